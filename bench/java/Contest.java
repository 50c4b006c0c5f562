import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import java.util.concurrent.ThreadLocalRandom;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.concurrent.atomic.AtomicIntegerArray;
import org.bson.Document;

/**
 * The contest of bench/src/guarded/contest.rs, on threads.
 *
 * <p>Each line of input is a request as JSON, and is answered with a JSON array of one tally a
 * task. The JVM lives until its input ends, so that it stays warm.
 */
final class Contest {
  private static final int OBJECTS = 10_000;

  /** Makes the contenders of a run. */
  interface Side {
    Contender contender(Document request, int task) throws Exception;
  }

  /** One task's way to a lock and to the documents. */
  interface Contender {
    /** Takes the lock, does the work between the cycle's enter and leave, and releases. */
    void run(Cycle cycle) throws Exception;
  }

  /** One use of one lock. */
  final class Cycle {
    private final int task;
    private final int number;
    private long granted;
    private boolean followsAnother;

    Cycle(int task, int number, long asked) {
      this.task = task;
      this.number = number;
      this.granted = asked;
    }

    String lock() {
      return prefix + "-" + number;
    }

    String key() {
      return "object-" + number;
    }

    void enter() {
      granted = System.nanoTime();
      if (occupied.getAndSet(number % OBJECTS, 1) == 1) {
        throw new IllegalStateException("two tasks held one lock at once");
      }
      followsAnother = lastTask.getAndSet(task) != task;
    }

    void leave() {
      occupied.set(number % OBJECTS, 0);
    }
  }

  private final Document request;
  private final String prefix;
  private final AtomicIntegerArray occupied = new AtomicIntegerArray(OBJECTS);
  private final AtomicInteger lastTask = new AtomicInteger();

  private Contest(Document request) {
    this.request = request;
    this.prefix = request.getString("prefix");
  }

  /** Answers requests, and then ends the JVM, which idle threads would keep alive. */
  static void serve(Side side) {
    ExecutorService threads = Executors.newCachedThreadPool();
    try (BufferedReader input =
        new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8))) {
      for (String line = input.readLine(); line != null; line = input.readLine()) {
        System.out.println(new Contest(Document.parse(line)).run(side, threads));
      }
    } catch (Exception failure) {
      failure.printStackTrace();
      System.exit(1);
    }
    System.exit(0);
  }

  private List<String> run(Side side, ExecutorService threads) throws Exception {
    List<Contender> contenders = new ArrayList<>();
    for (int task = 0; task < request.getInteger("tasks"); task++) {
      contenders.add(side.contender(request, task));
    }
    long length = TimeUnit.MILLISECONDS.toNanos(request.getInteger("milliseconds"));
    long deadline = System.nanoTime() + length;
    List<Callable<String>> tasks = new ArrayList<>();
    for (Contender contender : contenders) {
      int task = tasks.size();
      tasks.add(() -> contend(task, contender, deadline));
    }
    List<String> tallies = new ArrayList<>();
    for (Future<String> tally : threads.invokeAll(tasks)) {
      tallies.add(tally.get());
    }
    return tallies;
  }

  private String contend(int task, Contender contender, long deadline) throws Exception {
    String names = request.getString("names");
    boolean isHandover = names.equals("one") && request.getInteger("processes") > 1;
    int timed = 0;
    int all = 0;
    long worstWait = 0;
    long asked = System.nanoTime();
    while (asked - deadline < 0) {
      int number =
          switch (names) {
            case "one" -> 0;
            case "fresh" -> all;
            default -> ThreadLocalRandom.current().nextInt(OBJECTS);
          };
      Cycle cycle = new Cycle(task, number, asked);
      contender.run(cycle);
      worstWait = Math.max(worstWait, cycle.granted - asked);
      asked = System.nanoTime();
      all++;
      boolean counts = cycle.followsAnother || !isHandover;
      timed += counts && asked - deadline < 0 ? 1 : 0;
    }
    return new Document("timed", timed)
        .append("all", all)
        .append("worst_wait_ms", worstWait / 1e6)
        .toJson();
  }
}
