package io.lockstead.curator;

import static java.util.concurrent.TimeUnit.MILLISECONDS;
import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatThrownBy;

import io.lockstead.Guard;
import io.lockstead.Lock;
import io.lockstead.LockLostException;
import io.lockstead.Owner;
import io.lockstead.Store;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.Test;

/**
 * The bridge's own logic. A second Lockstead lock plays Curator's, which server-tests has for real.
 */
class BridgeLockTest {
  private final Store store = Store.open("memory:");
  private final Lock ours = store.service("s").lock("ours");
  private final LocksteadLock first = new LocksteadLock(store.service("s").lock("theirs"));
  private final BridgeLock bridge = new BridgeLock(first, ours);

  @AfterEach
  void close() {
    store.close();
  }

  @Test
  void itIsReentrantAndOnlyItsHolderReleasesIt() throws Exception {
    bridge.acquire();
    assertThat(bridge.acquire(-1, null)).isTrue();
    bridge.release();
    assertThat(bridge.isAcquiredInThisProcess() && bridge.guard().isHeld()).isTrue();
    bridge.release();
    assertThat(bridge.isAcquiredInThisProcess()).isFalse();
    assertThatThrownBy(bridge::release).isInstanceOf(IllegalMonitorStateException.class);
  }

  @Test
  void theFirstLockIsGivenBackWhateverBecomesOfTheSecond() throws Exception {
    Guard rival = ours.owner(new Owner()).acquire();
    assertThat(bridge.acquire(10, MILLISECONDS)).isFalse();
    assertThat(first.isAcquiredInThisProcess()).isFalse();
    rival.close();

    bridge.acquire();
    ours.revoke();
    bridge.guard().lost().get();
    // Call sites release only if this says so.
    assertThat(bridge.isAcquiredInThisProcess()).isTrue();
    assertThatThrownBy(bridge::release).isInstanceOf(LockLostException.class);
    assertThat(first.isAcquiredInThisProcess()).isFalse();
  }
}
