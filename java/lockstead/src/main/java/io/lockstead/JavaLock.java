package io.lockstead;

import java.time.Duration;
import java.util.ArrayDeque;
import java.util.Deque;
import java.util.HashMap;
import java.util.Map;
import java.util.Optional;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.locks.Condition;

/**
 * A {@link Lock} behind Java's own interface. The thread that locks it must unlock it, which it may
 * do through any instance for the same lock.
 */
public final class JavaLock implements java.util.concurrent.locks.Lock {
  /** Each thread's guards, by their lock's identity, the latest first. */
  private static final ThreadLocal<Map<Object, Deque<Guard>>> HELD =
      ThreadLocal.withInitial(HashMap::new);

  private final Lock lock;

  JavaLock(Lock lock) {
    this.lock = lock;
  }

  /**
   * This thread's guard, to fence writes with.
   *
   * @throws IllegalMonitorStateException if this thread has not locked it
   */
  public Guard guard() {
    return guards().element();
  }

  @Override
  public void lock() {
    keep(lock.acquireUninterruptibly(Lock.FOR_EVER));
  }

  @Override
  public void lockInterruptibly() throws InterruptedException {
    try {
      keep(lock.acquire());
    } catch (WaitInterruptedException cause) {
      throw asChecked(cause);
    }
  }

  @Override
  public boolean tryLock() {
    try {
      keep(lock.acquireUninterruptibly(Duration.ZERO));
      return true;
    } catch (BusyException busy) {
      return false;
    }
  }

  @Override
  public boolean tryLock(long time, TimeUnit unit) throws InterruptedException {
    try {
      Optional<Guard> guard = lock.tryAcquire(Duration.ofNanos(unit.toNanos(time)));
      guard.ifPresent(this::keep);
      return guard.isPresent();
    } catch (WaitInterruptedException cause) {
      throw asChecked(cause);
    }
  }

  /**
   * {@inheritDoc}
   *
   * @throws LockLostException if the lock was lost while this thread had it
   */
  @Override
  public void unlock() {
    Deque<Guard> guards = guards();
    Guard latest = guards.pop();
    if (guards.isEmpty()) {
      HELD.get().remove(lock.identity());
    }
    latest.close();
  }

  /** There are no conditions. */
  @Override
  public Condition newCondition() {
    throw new UnsupportedOperationException("a Lockstead lock has no conditions");
  }

  @Override
  public String toString() {
    return lock.toString();
  }

  private void keep(Guard guard) {
    HELD.get().computeIfAbsent(lock.identity(), first -> new ArrayDeque<>()).push(guard);
  }

  private Deque<Guard> guards() {
    Deque<Guard> guards = HELD.get().get(lock.identity());
    if (guards == null) {
      throw new IllegalMonitorStateException("this thread does not hold " + lock);
    }
    return guards;
  }

  /** Whoever throws Java's own exception clears the thread's flag. */
  private static InterruptedException asChecked(WaitInterruptedException cause) {
    Thread.interrupted();
    return new InterruptedException(cause.getMessage());
  }
}
