package example;

import static org.assertj.core.api.Assertions.assertThat;

import io.lockstead.Service;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;
import java.util.List;
import java.util.concurrent.CompletableFuture;
import java.util.stream.IntStream;
import org.junit.jupiter.api.Test;
import org.springframework.boot.SpringApplication;
import org.springframework.context.ConfigurableApplicationContext;

class CatalogTest {
  private final HttpClient http = HttpClient.newHttpClient();
  private String base;

  private CompletableFuture<HttpResponse<String>> send(String method, String path) {
    HttpRequest.Builder request = HttpRequest.newBuilder(URI.create(base + path));
    request.method(method, HttpRequest.BodyPublishers.noBody());
    return http.sendAsync(request.build(), HttpResponse.BodyHandlers.ofString());
  }

  @Test
  void theQuotaHoldsAndTheWorkerAndTheLeaderRun() throws Exception {
    String[] arguments = {
      "--lockstead.url=memory:", "--server.port=0", "--server.address=127.0.0.1"
    };
    try (ConfigurableApplicationContext context = SpringApplication.run(Catalog.class, arguments)) {
      base = "http://127.0.0.1:" + context.getEnvironment().getProperty("local.server.port");
      Service catalog = context.getBean(Service.class);
      catalog.awaitReady();
      assertThat(send("GET", "/actuator/health/readiness").get().body()).contains("UP");

      List<CompletableFuture<HttpResponse<String>>> requests =
          IntStream.range(0, 12).mapToObj(n -> send("PUT", "/teams/maps/datasets/d" + n)).toList();
      List<Integer> statuses = requests.stream().map(one -> one.join().statusCode()).toList();
      assertThat(statuses).containsOnly(200, 403).filteredOn(status -> status == 200).hasSize(3);

      while (catalog.collection("datasets").where("indexed = TRUE").count() < 3
          || catalog.collection("totals").all().count() == 0) {
        Thread.sleep(20);
      }
      String added = "d" + statuses.indexOf(200);
      assertThat(send("GET", "/datasets/" + added).get().body()).contains("\"indexed\":true");
      assertThat(send("PUT", "/teams/other/datasets/" + added).get().statusCode()).isEqualTo(409);
    }
  }
}
