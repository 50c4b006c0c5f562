package io.lockstead;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatThrownBy;

import ch.qos.logback.classic.Logger;
import ch.qos.logback.classic.spi.ILoggingEvent;
import ch.qos.logback.core.AppenderBase;
import java.nio.file.Path;
import java.time.Duration;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.FutureTask;
import java.util.function.Consumer;
import org.assertj.core.api.ThrowableAssert.ThrowingCallable;
import org.junit.jupiter.api.Test;

/** What lies between the JVM and the native library. */
class BoundaryTest extends WithStore {
  private static int handles() {
    return Calls.run(new Request("CountHandles")).next(Integer.class);
  }

  @Test
  void whateverIsLeftOfAClosedStoreThrows() {
    Documents items = service.collection("items");
    int before = handles();
    Guard guard = service.lock("l").acquire();
    CompletableFuture<Void> lost = guard.lost();
    rival.election("e").campaign();
    List<CompletableFuture<?>> waits =
        List.of(
            service.lock("l").acquireAsync(),
            service.election("e").campaignAsync(),
            service.workflows().submit(Graph.of(Task.of("a", "t"))).awaitAsync());
    store.close();

    List<ThrowingCallable> calls =
        List.of(
            () -> store.service("other"),
            () -> items.get(1, Object.class),
            () -> service.lock("l").acquire(),
            () -> service.transaction().begin(),
            () -> service.election("e").campaign(),
            items.all()::count);
    calls.forEach(call -> assertThatThrownBy(call).isInstanceOf(ClosedException.class));
    waits.forEach(wait -> assertThatThrownBy(wait::join).hasCauseInstanceOf(ClosedException.class));
    lost.join();
    assertThat(guard.remaining()).isZero();
    assertThatThrownBy(guard::close).isInstanceOf(LockLostException.class);
    otherStore.close();
    assertThat(handles()).isLessThanOrEqualTo(before - 2);
  }

  @Test
  void closingWaitsForAThreadThatIsInsideALockAndAdmitsNoOther() throws Exception {
    CountDownLatch isInside = new CountDownLatch(1);
    CountDownLatch mayLeave = new CountDownLatch(1);
    Started<Boolean> holder =
        new Started<>(
            () -> {
              try (Guard outer = service.lock("l").acquire()) {
                isInside.countDown();
                mayLeave.await();
                service.lock("needed to finish").acquire().close();
                return outer.isHeld();
              }
            });
    isInside.await();
    Thread closing = new Thread(store::close);
    closing.start();
    eventually(() -> closing.getState() == Thread.State.TIMED_WAITING);
    assertThatThrownBy(service.lock("other")::acquire).isInstanceOf(ClosedException.class);
    assertThat(rival.lock("l").tryAcquire()).isEmpty();
    mayLeave.countDown();
    assertThat(holder.get()).isTrue();
    closing.join();
  }

  @Test
  void workThatOutlastsTheShutdownTimeoutIsInterruptedAndReported() throws Exception {
    Store hasty = Store.builder().shutdownTimeout(Duration.ofMillis(50)).open("memory:");
    CountDownLatch started = new CountDownLatch(1);
    CountDownLatch stopped = new CountDownLatch(1);
    Worker.Handler<Object> endless =
        (attempt, input) -> {
          try {
            started.countDown();
            new CountDownLatch(1).await();
            return null;
          } finally {
            stopped.countDown();
          }
        };
    hasty.service("s").workflows().worker().handle("t", 1, Object.class, endless).start();
    hasty.service("s").workflows().submit(Graph.of(Task.of("a", "t")));
    started.await();
    assertThatThrownBy(hasty::close).hasMessage("a worker or leader was still in use after 50 ms");
    stopped.await();
  }

  @Test
  void workLeavesNoHandleBehind() {
    int before = handles();
    Documents items = service.collection("items");
    Batch batch = service.batch();
    for (int key = 0; key < 1000; key++) {
      batch.insert(items, key, Map.of());
    }
    batch.commit();
    Consumer<Object> giveUp =
        row -> {
          throw new IllegalStateException();
        };
    assertThatThrownBy(() -> items.all().forEach(Object.class, giveUp))
        .isInstanceOf(IllegalStateException.class);
    service.lock("l").acquire().close();
    service.transaction().on(items, 1).begin().close();
    Worker worker =
        service.workflows().worker().handle("t", 1, Object.class, (attempt, input) -> 1);
    Background working = worker.start();
    service.workflows().submit(Graph.of(Task.of("a", "t"))).await();
    working.close();
    assertThat(handles()).isLessThanOrEqualTo(before);
  }

  @Test
  void deepInputOnASmallStackDoesNotCrash() throws Exception {
    Object nested = Map.of();
    for (int depth = 0; depth < 98; depth++) {
      nested = Map.of("a", nested);
    }
    Object document = nested;
    for (int kibibytes = 256; kibibytes <= 1280; kibibytes += 128) {
      FutureTask<Long> work =
          new FutureTask<>(
              () -> {
                Documents items = service.collection("items");
                items.upsert("k", document);
                items.save(items.getStored("k", Object.class).orElseThrow(), document);
                return items.where("(".repeat(60) + "TRUE" + ")".repeat(60)).count();
              });
      new Thread(null, work, "small", kibibytes * 1024L).start();
      assertThat(work.get()).isEqualTo(1);
    }
  }

  @Test
  void theLogGoesToSlf4j() {
    CompletableFuture<String> line = new CompletableFuture<>();
    AppenderBase<ILoggingEvent> appender =
        new AppenderBase<>() {
          @Override
          protected void append(ILoggingEvent event) {
            if (event.getFormattedMessage().contains("was lost")) {
              line.complete(event.getLevel() + " " + event.getFormattedMessage());
            }
          }
        };
    appender.start();
    ((Logger) Logs.LOG).addAppender(appender);
    Guard guard = service.lock("two\nlines").maxHold(Duration.ofMillis(200)).acquire();
    guard.lost().join();
    assertThatThrownBy(guard::close).isInstanceOf(LockLostException.class);
    assertThat(line.join()).startsWith("INFO a lock was lost").doesNotContain("\n");
    ((Logger) Logs.LOG).detachAppender(appender);
  }

  @Test
  void failuresNameTheirCauseAndNoSecret() {
    assertThatThrownBy(() -> NativeLibrary.loadFromJar("Mac OS X-aarch64"))
        .isInstanceOf(IncompatibleException.class)
        .hasMessageContaining("no native library for Mac OS X-aarch64");
    assertThatThrownBy(() -> Store.open("postgres://ada:hunter2@127.0.0.1"))
        .isInstanceOf(InvalidException.class)
        .hasMessageNotContaining("hunter2");
  }

  /** Returns from its main method with everything still going. */
  static final class LeavesItOpen {
    private LeavesItOpen() {}

    public static void main(String[] arguments) {
      Service open = Store.open(arguments[0]).service("s");
      open.lock("l").acquireAsync().join().onLost(() -> {});
      open.workflows().worker().handle("t", 1, Object.class, (attempt, input) -> 1).start();
      open.election("e").start(term -> Thread.sleep(Long.MAX_VALUE));
    }
  }

  @Test
  void anOpenStoreLetsTheJvmExit() throws Exception {
    String java = Path.of(System.getProperty("java.home"), "bin", "java").toString();
    String classPath = System.getProperty("java.class.path");
    String main = LeavesItOpen.class.getName();
    Process jvm =
        new ProcessBuilder(
                java, "-Xcheck:jni", "-cp", classPath, main, folder.resolve("own.db").toString())
            .redirectErrorStream(true)
            .start();
    assertThat(jvm.inputReader().lines().toList()).noneMatch(line -> line.contains("WARNING"));
    assertThat(jvm.waitFor()).isZero();
  }
}
