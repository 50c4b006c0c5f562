package io.lockstead.spring;

import io.lockstead.LocksteadException;
import io.lockstead.Service;
import java.time.Duration;
import org.springframework.boot.health.contributor.Health;
import org.springframework.boot.health.contributor.HealthIndicator;

/** Up if the store answers and the service's storage is ready, and out of service until it is. */
public final class LocksteadHealthIndicator implements HealthIndicator {
  /** A probe that hangs tells less than one that says no. */
  private static final Duration PING_TIMEOUT = Duration.ofSeconds(3);

  private final Service service;

  /** An indicator for one service. */
  public LocksteadHealthIndicator(Service service) {
    this.service = service;
  }

  @Override
  public Health health() {
    try {
      service.ping(PING_TIMEOUT);
      return service.isReady()
          ? Health.up().withDetail("storage", "ready").build()
          : Health.outOfService().withDetail("storage", "being created").build();
    } catch (LocksteadException failure) {
      return Health.down(failure).build();
    }
  }
}
