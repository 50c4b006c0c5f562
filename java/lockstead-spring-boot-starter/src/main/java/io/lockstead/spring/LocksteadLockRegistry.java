package io.lockstead.spring;

import io.lockstead.JavaLock;
import io.lockstead.Service;
import java.time.Duration;
import org.springframework.integration.support.locks.LockRegistry;

/** Spring Integration's registry, whose locks are fair, reentrant and renew themselves. */
public final class LocksteadLockRegistry implements LockRegistry<JavaLock> {
  private final Service service;
  private final Duration lease;

  /** The lease is how long others wait for a holder that has died. */
  public LocksteadLockRegistry(Service service, Duration lease) {
    this.service = service;
    this.lease = lease;
  }

  /** The key must be a string, since other objects' text need not be the same in every process. */
  @Override
  public JavaLock obtain(Object lockKey) {
    if (!(lockKey instanceof String name)) {
      throw new IllegalArgumentException("a lock's key must be a String");
    }
    return service.lock(name).lease(lease).asJavaLock();
  }
}
