import java.io.IOException;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;
import java.util.UUID;
import java.util.regex.Matcher;
import java.util.regex.Pattern;

/**
 * Adds to a counter under a lock, with nothing but the JDK.
 *
 * <p>{@code CATALOG_TOKEN=… java examples/FencedCounter.java http://127.0.0.1:7070 10}
 */
public final class FencedCounter {
  private static final String LOCK = "/locks/counter";
  private static final String COUNTER = "/collections/counters/documents/visits";

  private final HttpClient http =
      HttpClient.newBuilder().version(HttpClient.Version.HTTP_1_1).build();
  private final String service;
  private final String bearer;

  private FencedCounter(String server, String token) {
    service = server + "/v1/catalog";
    bearer = "Bearer " + token;
  }

  public static void main(String[] arguments) throws IOException, InterruptedException {
    FencedCounter counter = new FencedCounter(arguments[0], System.getenv("CATALOG_TOKEN"));
    for (int left = Integer.parseInt(arguments[1]); left > 0; ) {
      if (counter.increment()) {
        left--;
      }
    }
  }

  /** False if the lock was lost first, and so nothing was written. */
  private boolean increment() throws IOException, InterruptedException {
    String grant = acquire();
    // Work that can outlast the grant's valid_for_ms must also POST to /renew meanwhile.
    try {
      HttpResponse<String> current = expect(send("GET", COUNTER, "", null), 200, 404);
      long count =
          current.statusCode() == 404 ? 1 : Long.parseLong(field(current.body(), "count")) + 1;
      // However long this thread was paused, the store takes the write only if the lock is still
      // ours.
      HttpResponse<String> written =
          send("PUT", COUNTER, "{\"count\":" + count + "}", field(grant, "fence"));
      if (expect(written, 204, 410).statusCode() == 410) {
        return false;
      }
      System.out.println(count + " under token " + field(grant, "token"));
      return true;
    } finally {
      send("POST", LOCK + "/release", "{\"token\":\"" + field(grant, "token") + "\"}", null);
    }
  }

  private String acquire() throws IOException, InterruptedException {
    // With one id, asking again never queues behind the first request.
    String request =
        "{\"request_id\":\"" + UUID.randomUUID() + "\",\"wait_ms\":60000,\"holder\":\"java\"}";
    while (true) {
      HttpResponse<String> reply = expect(send("POST", LOCK + "/acquire", request, null), 200, 423);
      if (reply.statusCode() == 200) {
        return reply.body();
      }
    }
  }

  private HttpResponse<String> send(String method, String path, String body, String fence)
      throws IOException, InterruptedException {
    HttpRequest.Builder request =
        HttpRequest.newBuilder(URI.create(service + path))
            .header("Authorization", bearer)
            .header("Content-Type", "application/json")
            .method(method, HttpRequest.BodyPublishers.ofString(body));
    if (fence != null) {
      request.header("Lockstead-Fence", fence);
    }
    return http.send(request.build(), HttpResponse.BodyHandlers.ofString());
  }

  private static HttpResponse<String> expect(HttpResponse<String> reply, int usual, int other)
      throws IOException {
    if (reply.statusCode() != usual && reply.statusCode() != other) {
      throw new IOException(reply.body());
    }
    return reply;
  }

  /** The JDK has no JSON parser, and these replies are flat. A real service would use its own. */
  private static String field(String json, String name) throws IOException {
    Matcher value = Pattern.compile("\"" + name + "\":\"?([^\",}]*)").matcher(json);
    if (!value.find()) {
      throw new IOException("no " + name + " in " + json);
    }
    return value.group(1);
  }
}
