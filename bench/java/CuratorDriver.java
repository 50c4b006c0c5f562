import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicBoolean;
import java.util.concurrent.atomic.AtomicInteger;
import org.apache.curator.framework.CuratorFramework;
import org.apache.curator.framework.CuratorFrameworkFactory;
import org.apache.curator.framework.recipes.locks.InterProcessMutex;
import org.apache.curator.retry.ExponentialBackoffRetry;

/**
 * Runs the contest of bench/src/locks/contest.rs on Curator's InterProcessMutex.
 *
 * <p>Each line of input is "CLIENTS SESSIONS LOCKS MILLISECONDS", and is answered with a JSON array
 * of one tally a client. The JVM lives until its input ends, so that it stays warm.
 */
public final class CuratorDriver {
    private final String address;
    private final List<CuratorFramework> sessions = new ArrayList<>();
    private final ExecutorService threads = Executors.newCachedThreadPool();

    /** Who is inside one lock, and who was last. */
    private static final class Section {
        final AtomicBoolean occupied = new AtomicBoolean();
        final AtomicInteger lastOwner = new AtomicInteger(-1);
    }

    private CuratorDriver(String address) {
        this.address = address;
    }

    public static void main(String[] arguments) {
        CuratorDriver driver = new CuratorDriver(arguments[0]);
        try (BufferedReader input =
                new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8))) {
            for (String line = input.readLine(); line != null; line = input.readLine()) {
                String[] words = line.split(" ");
                System.out.println(driver.contest(
                        Integer.parseInt(words[0]),
                        Integer.parseInt(words[1]),
                        Integer.parseInt(words[2]),
                        Long.parseLong(words[3])));
            }
        } catch (Exception failure) {
            failure.printStackTrace();
            System.exit(1);
        }
        // Idle pool threads would keep the JVM alive.
        System.exit(0);
    }

    private void connect(int count) throws InterruptedException {
        while (sessions.size() < count) {
            CuratorFramework session =
                    CuratorFrameworkFactory.newClient(address, new ExponentialBackoffRetry(100, 3));
            session.start();
            if (!session.blockUntilConnected(30, TimeUnit.SECONDS)) {
                throw new IllegalStateException("ZooKeeper did not answer at " + address);
            }
            sessions.add(session);
        }
    }

    private List<String> contest(int clients, int sessionCount, int locks, long milliseconds)
            throws Exception {
        connect(sessionCount);
        List<Section> sections = new ArrayList<>();
        while (sections.size() < locks) {
            sections.add(new Section());
        }
        long deadline = System.nanoTime() + TimeUnit.MILLISECONDS.toNanos(milliseconds);
        List<Callable<String>> contenders = new ArrayList<>();
        for (int place = 0; place < clients; place++) {
            int client = place;
            // A mutex each, so that no grant is a reentrant one.
            InterProcessMutex mutex = new InterProcessMutex(
                    sessions.get(client % sessionCount), "/lock-" + client % locks);
            contenders.add(() -> contend(client, mutex, sections.get(client % locks), deadline));
        }
        List<String> tallies = new ArrayList<>();
        for (Future<String> tally : threads.invokeAll(contenders)) {
            tallies.add(tally.get());
        }
        return tallies;
    }

    private static String contend(
            int client, InterProcessMutex mutex, Section section, long deadline) throws Exception {
        long grants = 0;
        long handovers = 0;
        long worstWait = 0;
        for (long asked = System.nanoTime(); asked - deadline < 0; asked = System.nanoTime()) {
            mutex.acquire();
            try {
                if (section.occupied.getAndSet(true)) {
                    throw new IllegalStateException("two clients held one lock at once");
                }
                long granted = System.nanoTime();
                int previous = section.lastOwner.getAndSet(client);
                worstWait = Math.max(worstWait, granted - asked);
                if (granted - deadline < 0) {
                    grants++;
                    handovers += previous != client && previous != -1 ? 1 : 0;
                }
                section.occupied.set(false);
            } finally {
                mutex.release();
            }
        }
        return "{\"grants\":" + grants + ",\"handovers\":" + handovers
                + ",\"worst_wait_ms\":" + worstWait / 1e6 + "}";
    }
}
