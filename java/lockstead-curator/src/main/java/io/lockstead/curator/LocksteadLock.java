package io.lockstead.curator;

import io.lockstead.Guard;
import io.lockstead.JavaLock;
import io.lockstead.Lock;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.TimeUnit;
import org.apache.curator.framework.recipes.locks.InterProcessLock;

/**
 * A Lockstead lock in place of Curator's {@code InterProcessMutex}. Like that, it is fair and
 * reentrant, and the thread that acquires it must release it.
 */
public final class LocksteadLock implements InterProcessLock {
  private final JavaLock lock;
  private final Set<Guard> guards = ConcurrentHashMap.newKeySet();

  /** Any mode will do, so a {@linkplain Lock#shared shared} one stands in for a read lock. */
  public LocksteadLock(Lock lock) {
    this.lock = lock.asJavaLock();
  }

  /**
   * This thread's guard, to fence writes with.
   *
   * @throws IllegalMonitorStateException if this thread does not hold the lock
   */
  public Guard guard() {
    return lock.guard();
  }

  @Override
  public void acquire() throws InterruptedException {
    lock.lockInterruptibly();
    guards.add(guard());
  }

  /** As with Curator, a null unit waits without limit. */
  @Override
  public boolean acquire(long time, TimeUnit unit) throws InterruptedException {
    if (unit == null) {
      acquire();
      return true;
    }
    return lock.tryLock(time, unit) && guards.add(guard());
  }

  /** Throws {@link io.lockstead.LockLostException} if the lock was lost while it was in use. */
  @Override
  public void release() {
    guards.remove(guard());
    lock.unlock();
  }

  /** As with Curator, it stays true until the release, even if the lock is lost. */
  @Override
  public boolean isAcquiredInThisProcess() {
    return !guards.isEmpty();
  }

  @Override
  public String toString() {
    return lock.toString();
  }
}
