package io.lockstead;

import java.time.Duration;
import java.util.concurrent.Callable;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.atomic.AtomicBoolean;

/**
 * Something that is held for a limited time and renews itself: a lock's {@link Guard}, a leader's
 * {@link Term} or a task's {@link Attempt}. It is renewed outside the JVM's heap, and so through a
 * pause for garbage collection.
 */
public abstract class Lease {
  final long handle;

  private final long token;
  private final AtomicBoolean hasEnded = new AtomicBoolean();
  private CompletableFuture<Void> lost;

  Lease(Reply granted) {
    long[] handleAndToken = granted.next(long[].class);
    this.handle = handleAndToken[0];
    this.token = handleAndToken[1];
  }

  /** A number that is higher than that of every earlier holder. */
  public final long token() {
    return token;
  }

  /** What makes the store refuse writes once the lease has passed on. */
  public final Fence fence() {
    return new Fence(handle);
  }

  /** Whether it is still held. Once false, it stays false. */
  public final boolean isHeld() {
    return !remaining().isZero();
  }

  /** How long it is sure to be held even if no renewal succeeds. */
  public final Duration remaining() {
    Reply reply = Calls.run(new Request("Remaining").with("lease", handle));
    return Duration.ofNanos(reply.next(Long.class));
  }

  /** Completes if it is lost, which is before anybody else gets it, but not if it is released. */
  public final CompletableFuture<Void> lost() {
    return watch().copy();
  }

  /** Calls back once, on another thread, if it is {@linkplain #lost lost} or already has been. */
  @SuppressWarnings("FutureReturnValueIgnored") // The stage catches its own failure.
  public final void onLost(Runnable callback) {
    Runnable logged =
        () -> {
          try {
            callback.run();
          } catch (RuntimeException failure) {
            Logs.LOG.error("a callback for the loss of {} has failed", this, failure);
          }
        };
    watch().thenRunAsync(logged, Threads.CALLBACKS);
  }

  @SuppressWarnings("FutureReturnValueIgnored") // That request cannot fail.
  private synchronized CompletableFuture<Void> watch() {
    if (lost == null) {
      CompletableFuture<Void> signal = new CompletableFuture<>();
      lost = signal;
      Calls.submit(
          new Request("Lost").with("lease", handle),
          reply -> !hasEnded.get() && signal.complete(null));
    }
    return lost;
  }

  /** Says whether this was the first end. */
  final boolean markEnded() {
    return !hasEnded.getAndSet(true);
  }

  /** Without a store, {@code open} is null. */
  final void release(OpenLeases open) {
    if (!markEnded()) {
      return;
    }
    try {
      Calls.run(new Request("Release").with("lease", handle));
    } finally {
      if (open != null) {
        open.remove(this);
      }
    }
  }

  /**
   * Runs work on this thread, and interrupts it if the lease is lost meanwhile, and never later.
   */
  final <T> T interruptingOnLoss(Callable<T> work) throws Exception {
    Interrupter interrupter = new Interrupter();
    onLost(interrupter::interrupt);
    try {
      return work.call();
    } finally {
      interrupter.disarm();
    }
  }

  private static final class Interrupter {
    private Thread target = Thread.currentThread();

    synchronized void interrupt() {
      if (target != null) {
        target.interrupt();
      }
    }

    /** The thread is one of Lockstead's, and its next work must start afresh. */
    synchronized void disarm() {
      target = null;
      Thread.interrupted();
    }
  }
}
