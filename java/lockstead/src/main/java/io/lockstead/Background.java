package io.lockstead;

import java.time.Duration;
import java.util.List;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CompletionException;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.TimeUnit;

/**
 * A running worker or candidate. Closing its store closes it first. Its threads are daemons, so a
 * program that has nothing else to do should {@link #await} it.
 */
public final class Background implements AutoCloseable {
  static final String WHAT = "a worker or leader";

  private final Runnable stop;
  private final List<Thread> threads;
  private final CompletableFuture<Void> ended;
  private final Duration shutdownTimeout;

  @SuppressWarnings("FutureReturnValueIgnored") // The stage only logs.
  Background(
      Runnable stop,
      List<Thread> threads,
      CompletableFuture<Void> ended,
      Duration shutdownTimeout) {
    this.stop = stop;
    this.threads = threads;
    this.ended = ended;
    this.shutdownTimeout = shutdownTimeout;
    ended.whenComplete(
        (nothing, failure) -> {
          if (failure != null) {
            Logs.LOG.error("a worker or candidate has stopped for good", failure);
          }
        });
    threads.forEach(Thread::start);
  }

  /** Completes when it has ended. It rides out outages, and fails on any other error. */
  public CompletableFuture<Void> ended() {
    return ended.copy();
  }

  /** Waits until it has {@linkplain #ended ended}, and throws what ended it, if anything did. */
  public void await() {
    try {
      ended.get();
    } catch (InterruptedException interrupted) {
      Thread.currentThread().interrupt();
      throw new WaitInterruptedException();
    } catch (ExecutionException failure) {
      throw failure.getCause() instanceof LocksteadException own
          ? own
          : new CompletionException(failure.getCause());
    }
  }

  /**
   * Stops it, and waits for up to the store's shutdown timeout. A worker finishes the tasks in
   * hand. A leader is interrupted, and resigns once its work has returned.
   *
   * @throws UnavailableException if it is still at work by then, and has been interrupted
   */
  @Override
  public void close() {
    closeAll(List.of(this), shutdownTimeout);
  }

  static void closeAll(List<Background> all, Duration timeout) {
    if (!stopAll(all, timeout)) {
      throw stillAtWork(WHAT, timeout);
    }
  }

  static LocksteadException stillAtWork(String what, Duration timeout) {
    return new UnavailableException(what + " was still in use after " + timeout.toMillis() + " ms");
  }

  /** Says whether all have ended in time. Those that have not are interrupted. */
  static boolean stopAll(List<Background> all, Duration timeout) {
    all.forEach(work -> work.stop.run());
    // Work that closes itself cannot wait for itself.
    CompletableFuture<?>[] endings =
        all.stream()
            .filter(work -> !work.threads.contains(Thread.currentThread()))
            .map(work -> work.ended)
            .toArray(CompletableFuture<?>[]::new);
    boolean haveEnded =
        CompletableFuture.allOf(endings)
            .handle((nothing, loggedFailure) -> true)
            .completeOnTimeout(false, TimeUnit.NANOSECONDS.convert(timeout), TimeUnit.NANOSECONDS)
            .join();
    if (!haveEnded) {
      all.forEach(work -> work.threads.forEach(Thread::interrupt));
    }
    return haveEnded;
  }
}
