import com.mongodb.ConnectionString;
import com.mongodb.MongoClientSettings;
import com.mongodb.ReadConcern;
import com.mongodb.WriteConcern;
import com.mongodb.client.MongoClient;
import com.mongodb.client.MongoClients;
import com.mongodb.client.MongoCollection;
import com.mongodb.client.model.Filters;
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
import org.apache.curator.framework.CuratorFramework;
import org.apache.curator.framework.CuratorFrameworkFactory;
import org.apache.curator.framework.recipes.locks.InterProcessMutex;
import org.apache.curator.retry.ExponentialBackoffRetry;
import org.bson.Document;
import org.bson.conversions.Bson;

/**
 * Runs the contest of bench/src/guarded/contest.rs with Curator's InterProcessMutex, around plain
 * reads and writes by MongoDB's Java driver.
 *
 * <p>Each line of input is a request as JSON, and is answered with a JSON array of one tally a task.
 * The JVM lives until its input ends, so that it stays warm.
 */
public final class CuratorDriver {
    private static final int OBJECTS = 10_000;

    private final String zooKeeperAddress;
    private final MongoClientSettings mongoSettings;
    private final List<Connections> processes = new ArrayList<>();
    private final ExecutorService threads = Executors.newCachedThreadPool();

    /** What one process of an application would have. */
    private record Connections(CuratorFramework session, MongoClient mongo) {}

    /** What the tasks of one run share. */
    private record Run(
            Document request, AtomicIntegerArray occupied, AtomicInteger lastTask, long deadline) {}

    private CuratorDriver(String zooKeeperAddress, String mongoUrl) {
        this.zooKeeperAddress = zooKeeperAddress;
        this.mongoSettings = MongoClientSettings.builder()
                .applyConnectionString(new ConnectionString(mongoUrl))
                .writeConcern(WriteConcern.MAJORITY.withJournal(true))
                .readConcern(ReadConcern.MAJORITY)
                .build();
    }

    public static void main(String[] arguments) {
        CuratorDriver driver = new CuratorDriver(arguments[0], arguments[1]);
        try (BufferedReader input =
                new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8))) {
            for (String line = input.readLine(); line != null; line = input.readLine()) {
                System.out.println(driver.contest(Document.parse(line)));
            }
        } catch (Exception failure) {
            failure.printStackTrace();
            System.exit(1);
        }
        // Idle pool threads would keep the JVM alive.
        System.exit(0);
    }

    private void connect(int count) throws InterruptedException {
        while (processes.size() < count) {
            CuratorFramework session = CuratorFrameworkFactory.newClient(
                    zooKeeperAddress, new ExponentialBackoffRetry(100, 3));
            session.start();
            if (!session.blockUntilConnected(30, TimeUnit.SECONDS)) {
                throw new IllegalStateException("ZooKeeper did not answer at " + zooKeeperAddress);
            }
            processes.add(new Connections(session, MongoClients.create(mongoSettings)));
        }
    }

    private List<String> contest(Document request) throws Exception {
        int processCount = request.getInteger("processes");
        connect(processCount);
        long deadline =
                System.nanoTime() + TimeUnit.MILLISECONDS.toNanos(request.getInteger("milliseconds"));
        Run run = new Run(request, new AtomicIntegerArray(OBJECTS), new AtomicInteger(), deadline);
        List<Callable<String>> tasks = new ArrayList<>();
        for (int task = 0; task < request.getInteger("tasks"); task++) {
            Connections process = processes.get(task % processCount);
            int number = task;
            tasks.add(() -> contend(run, number, process));
        }
        List<String> tallies = new ArrayList<>();
        for (Future<String> tally : threads.invokeAll(tasks)) {
            tallies.add(tally.get());
        }
        return tallies;
    }

    private static String contend(Run run, int task, Connections process) throws Exception {
        Document request = run.request();
        AtomicIntegerArray occupied = run.occupied();
        long deadline = run.deadline();
        MongoCollection<Document> objects = process.mongo()
                .getDatabase(request.getString("database"))
                .getCollection(request.getString("collection"));
        boolean writes = !request.getString("work").equals("lock");
        String names = request.getString("names");
        String prefix = "/" + request.getString("prefix") + "-";
        boolean isHandover = names.equals("one") && request.getInteger("processes") > 1;
        int timed = 0;
        int all = 0;
        long worstWait = 0;
        long asked = System.nanoTime();
        while (asked - deadline < 0) {
            int number = switch (names) {
                case "one" -> 0;
                case "fresh" -> all;
                default -> ThreadLocalRandom.current().nextInt(OBJECTS);
            };
            InterProcessMutex mutex = new InterProcessMutex(process.session(), prefix + number);
            boolean counts;
            mutex.acquire();
            try {
                worstWait = Math.max(worstWait, System.nanoTime() - asked);
                if (occupied.getAndSet(number % OBJECTS, 1) == 1) {
                    throw new IllegalStateException("two tasks held one lock at once");
                }
                counts = !isHandover || run.lastTask().getAndSet(task) != task;
                if (writes) {
                    raiseCounter(objects, number);
                }
                occupied.set(number % OBJECTS, 0);
            } finally {
                mutex.release();
            }
            asked = System.nanoTime();
            all++;
            timed += counts && asked - deadline < 0 ? 1 : 0;
        }
        return new Document("timed", timed)
                .append("all", all)
                .append("worst_wait_ms", worstWait / 1e6)
                .toJson();
    }

    private static void raiseCounter(MongoCollection<Document> objects, int number) {
        Bson key = Filters.eq("_id", "object-" + number);
        Document object = objects.find(key).first();
        object.put("counter", object.getLong("counter") + 1);
        objects.replaceOne(key, object);
    }
}
