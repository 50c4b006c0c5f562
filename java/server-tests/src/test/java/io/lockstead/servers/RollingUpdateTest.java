package io.lockstead.servers;

import static org.assertj.core.api.Assertions.assertThat;

import io.lockstead.Lock;
import io.lockstead.Store;
import io.lockstead.curator.BridgeLock;
import io.lockstead.curator.LocksteadLock;
import java.io.IOException;
import java.net.InetAddress;
import java.nio.file.FileAlreadyExistsException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.concurrent.Callable;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import java.util.concurrent.atomic.AtomicBoolean;
import java.util.concurrent.atomic.AtomicInteger;
import org.apache.curator.framework.CuratorFramework;
import org.apache.curator.framework.CuratorFrameworkFactory;
import org.apache.curator.framework.recipes.locks.InterProcessLock;
import org.apache.curator.framework.recipes.locks.InterProcessMutex;
import org.apache.curator.retry.RetryOneTime;
import org.apache.curator.test.InstanceSpec;
import org.apache.curator.test.TestingServer;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/** Three JVMs move from Curator on a real ZooKeeper to Lockstead on MongoDB, one at a time. */
class RollingUpdateTest {
  /** How often each JVM takes the lock after each step of the update. */
  private static final int TURNS = 25;

  @TempDir Path folder;
  private final List<Child> pods = new ArrayList<>();
  private Child mongod;
  private String url;
  private TestingServer zooKeeper;

  /** Takes the lock on three threads, and answers each line with its turns so far. */
  static final class Pod {
    private final AtomicBoolean isStopping = new AtomicBoolean();
    private final AtomicInteger turns = new AtomicInteger();

    public static void main(String[] arguments) throws Exception {
      try (CuratorFramework client =
              CuratorFrameworkFactory.newClient(arguments[1], new RetryOneTime(100));
          Store store = Store.open(arguments[2])) {
        client.start();
        InterProcessLock theirs = new InterProcessMutex(client, "/locks/account");
        Lock ours = store.service("bank").lock("account");
        InterProcessLock lock =
            switch (arguments[0]) {
              case "old" -> theirs;
              case "bridge" -> new BridgeLock(theirs, ours);
              default -> new LocksteadLock(ours);
            };
        new Pod().serve(lock, Path.of(arguments[3]));
      }
    }

    private void serve(InterProcessLock lock, Path occupied) throws Exception {
      ExecutorService threads = Executors.newCachedThreadPool();
      Callable<Void> work = () -> work(lock, occupied);
      List<Future<Void>> all =
          List.of(threads.submit(work), threads.submit(work), threads.submit(work));
      threads.shutdown();
      while (Child.INPUT.readLine() != null && all.stream().noneMatch(Future::isDone)) {
        System.out.println(turns);
      }
      isStopping.set(true);
      for (Future<Void> thread : all) {
        thread.get();
      }
    }

    private Void work(InterProcessLock lock, Path occupied) throws Exception {
      while (!isStopping.get()) {
        lock.acquire();
        lock.acquire();
        lock.release();
        try {
          Files.createFile(occupied);
          // Gives a wrongly admitted holder the time to be seen.
          Thread.sleep(2);
          Files.delete(occupied);
        } catch (FileAlreadyExistsException overlap) {
          Files.writeString(occupied.resolveSibling("overlapped"), "");
        } finally {
          lock.release();
        }
        turns.incrementAndGet();
      }
      return null;
    }
  }

  @BeforeEach
  void startServers() throws Exception {
    mongod = Child.server("mongodb", "mongod");
    url = mongod.readLine();
    String loopback = InetAddress.getLoopbackAddress().getHostAddress();
    Map<String, Object> settings = Map.of("clientPortAddress", loopback);
    InstanceSpec spec = new InstanceSpec(null, -1, -1, -1, true, -1, -1, -1, settings, loopback);
    zooKeeper = new TestingServer(spec, true);
  }

  @AfterEach
  void stopAll() throws IOException {
    for (Child pod : pods) {
      pod.close();
    }
    if (zooKeeper != null) {
      zooKeeper.close();
      mongod.close();
    }
  }

  private void start(String version) throws IOException {
    String occupied = folder.resolve("occupied").toString();
    pods.add(Child.jvm(Pod.class, Map.of(), version, zooKeeper.getConnectString(), url, occupied));
  }

  private static int turnsOf(Child pod) throws IOException {
    return Integer.parseInt(pod.ask("how many"));
  }

  private void letEachTakeTurns() throws Exception {
    for (Child pod : pods) {
      int goal = turnsOf(pod) + TURNS;
      while (turnsOf(pod) < goal) {
        Thread.sleep(20);
      }
    }
  }

  @Test
  void oldToBridgeToNewNeverHasTwoHolders() throws Exception {
    for (String version : List.of("old", "bridge", "new")) {
      for (int count = 0; count < 3; count++) {
        if (pods.size() == 3) {
          pods.remove(0).close();
        }
        start(version);
        letEachTakeTurns();
      }
    }
    assertThat(folder.resolve("overlapped")).doesNotExist();
  }

  @Test
  void skippingTheBridgeDoes() throws Exception {
    start("old");
    start("new");
    letEachTakeTurns();
    letEachTakeTurns();
    assertThat(folder.resolve("overlapped")).exists();
  }
}
