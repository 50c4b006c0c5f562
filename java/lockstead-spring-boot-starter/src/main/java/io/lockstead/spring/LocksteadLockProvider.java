package io.lockstead.spring;

import io.lockstead.Guard;
import io.lockstead.LockLostException;
import io.lockstead.Owner;
import io.lockstead.Service;
import java.time.Duration;
import java.util.Collections;
import java.util.List;
import java.util.Optional;
import net.javacrumbs.shedlock.core.LockConfiguration;
import net.javacrumbs.shedlock.core.LockProvider;
import net.javacrumbs.shedlock.core.SimpleLock;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/**
 * ShedLock's provider. {@code lockAtLeastFor} is the lock's minimum hold, and {@code lockAtMostFor}
 * its maximum. A holder that dies is replaced after the lease, or that maximum if it is shorter.
 */
public final class LocksteadLockProvider implements LockProvider {
  private static final Logger LOG = LoggerFactory.getLogger(LocksteadLockProvider.class);
  private static final Duration MIN_LEASE = Duration.ofSeconds(1);

  private final Service service;
  private final Duration lease;

  /** The lease is how long others wait for a holder that has died. */
  public LocksteadLockProvider(Service service, Duration lease) {
    this.service = service;
    this.lease = lease;
  }

  @Override
  public Optional<SimpleLock> lock(LockConfiguration configuration) {
    // ShedLock's users count on having the lock back at about its maximum, whatever its holder
    // does.
    Duration limit = Collections.max(List.of(configuration.getLockAtMostFor(), MIN_LEASE));
    return service
        .lock(configuration.getName())
        // An asynchronous job keeps its lock while its scheduler's thread goes on to the next tick.
        .owner(new Owner())
        .lease(Collections.min(List.of(lease, limit)))
        .minHold(configuration.getLockAtLeastFor())
        .maxHold(configuration.getLockAtMostFor())
        .tryAcquire()
        .map(guard -> () -> release(guard));
  }

  private static void release(Guard guard) {
    try {
      guard.close();
    } catch (LockLostException lost) {
      LOG.warn("a job went on after its lock had ended: {}", lost.getMessage());
    }
  }
}
