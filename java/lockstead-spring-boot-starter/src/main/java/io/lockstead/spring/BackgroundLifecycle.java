package io.lockstead.spring;

import io.lockstead.Store;
import org.springframework.context.SmartLifecycle;

/**
 * Stops workers and leaders after the web server, whose last requests may need them, and before any
 * bean that they use is destroyed.
 */
final class BackgroundLifecycle implements SmartLifecycle {
  private final Store store;
  private volatile boolean isRunning;

  BackgroundLifecycle(Store store) {
    this.store = store;
  }

  @Override
  public void start() {
    isRunning = true;
  }

  @Override
  public void stop() {
    isRunning = false;
    store.stopBackground();
  }

  @Override
  public boolean isRunning() {
    return isRunning;
  }

  /** Nothing could start them again. */
  @Override
  public boolean isPauseable() {
    return false;
  }

  /** Higher phases stop first, and the web server's and the schedulers' are near the highest. */
  @Override
  public int getPhase() {
    return 0;
  }
}
