package io.lockstead;

import java.time.Duration;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.TimeUnit;

/**
 * A store's guards and terms that have yet to be closed. A Java thread cannot be stopped, so a
 * store that released these at once would give a lock away with its holder still inside.
 */
final class OpenLeases {
  /** Each with the thread that it was granted to. */
  private final Map<Lease, Thread> open = new ConcurrentHashMap<>();

  private volatile boolean isClosing;

  /** Once the store is closing, only a thread that must finish its work gets any more. */
  <L extends Lease> L add(L lease) {
    Thread thread = Thread.currentThread();
    open.put(lease, thread);
    if (isClosing && open.values().stream().filter(thread::equals).count() == 1) {
      try {
        lease.release(this);
      } catch (LockLostException expected) {
        // The store has released it.
      }
      throw new ClosedException("the store has been shut down");
    }
    return lease;
  }

  void remove(Lease lease) {
    open.remove(lease);
    if (isClosing) {
      synchronized (this) {
        notifyAll();
      }
    }
  }

  /** Waits until no other thread has any, and says whether that came in time. */
  synchronized boolean drain(Duration timeout) {
    isClosing = true;
    long began = System.nanoTime();
    boolean wasInterrupted = false;
    long left = TimeUnit.NANOSECONDS.convert(timeout);
    while (left > 0 && hasOthers()) {
      try {
        TimeUnit.NANOSECONDS.timedWait(this, left);
      } catch (InterruptedException interrupted) {
        wasInterrupted = true;
      }
      left = TimeUnit.NANOSECONDS.convert(timeout.minusNanos(System.nanoTime() - began));
    }
    if (wasInterrupted) {
      Thread.currentThread().interrupt();
    }
    return !hasOthers();
  }

  private boolean hasOthers() {
    return !open.values().stream().allMatch(Thread.currentThread()::equals);
  }
}
