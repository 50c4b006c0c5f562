package io.lockstead.curator;

import io.lockstead.Guard;
import io.lockstead.Lock;
import java.util.Objects;
import java.util.concurrent.TimeUnit;
import org.apache.curator.framework.recipes.locks.InterProcessLock;

/**
 * Takes a Curator lock and then a Lockstead lock, and so excludes the holders of either.
 *
 * <p>It takes two rolling updates to move: from Curator's lock to this, and once no process has
 * only Curator's, from this to {@link LocksteadLock}.
 */
public final class BridgeLock implements InterProcessLock {
  private final InterProcessLock curator;
  private final LocksteadLock lockstead;

  /** The lock that the application has, and the one that it is moving to. */
  public BridgeLock(InterProcessLock curator, Lock lockstead) {
    this.curator = Objects.requireNonNull(curator);
    this.lockstead = new LocksteadLock(lockstead);
  }

  /** See {@link LocksteadLock#guard}. */
  public Guard guard() {
    return lockstead.guard();
  }

  @Override
  public void acquire() throws Exception {
    curator.acquire();
    acquireSecond(Long.MAX_VALUE);
  }

  /** The time covers both locks. As with Curator, a null unit waits without limit. */
  @Override
  public boolean acquire(long time, TimeUnit unit) throws Exception {
    if (unit == null) {
      acquire();
      return true;
    }
    long began = System.nanoTime();
    long limit = Math.max(0, unit.toNanos(time));
    return curator.acquire(time, unit) && acquireSecond(limit - (System.nanoTime() - began));
  }

  @Override
  public void release() throws Exception {
    // A thread that holds nothing must not release Curator's lock, which may let any thread do so.
    Guard unusedGuard = guard();
    try {
      lockstead.release();
    } finally {
      releaseCurator();
    }
  }

  @Override
  public boolean isAcquiredInThisProcess() {
    return curator.isAcquiredInThisProcess() && lockstead.isAcquiredInThisProcess();
  }

  private boolean acquireSecond(long nanos) throws Exception {
    boolean isAcquired = false;
    try {
      isAcquired = lockstead.acquire(nanos, TimeUnit.NANOSECONDS);
      return isAcquired;
    } finally {
      if (!isAcquired) {
        releaseCurator();
      }
    }
  }

  /** On an interrupted thread, Curator's release would give up its wait for ZooKeeper. */
  private void releaseCurator() throws Exception {
    boolean wasInterrupted = Thread.interrupted();
    try {
      curator.release();
    } finally {
      if (wasInterrupted) {
        Thread.currentThread().interrupt();
      }
    }
  }
}
