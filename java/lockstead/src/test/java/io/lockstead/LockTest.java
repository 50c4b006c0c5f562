package io.lockstead;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatThrownBy;

import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.TimeUnit;
import org.junit.jupiter.api.Test;

class LockTest extends WithStore {
  record Counter(int count) {}

  @Test
  void threadsOfTwoStoresTakeTurns() throws Exception {
    service.collection("counters").insert("c", new Counter(0));
    List<Started<Void>> threads = new ArrayList<>();
    for (int n = 0; n < 8; n++) {
      Service own = n % 2 == 0 ? service : rival;
      threads.add(new Started<>(() -> addTen(own)));
    }
    for (Started<Void> thread : threads) {
      thread.get();
    }
    assertThat(rival.collection("counters").get("c", Counter.class)).contains(new Counter(80));
  }

  private static Void addTen(Service own) {
    Documents counters = own.collection("counters");
    for (int n = 0; n < 10; n++) {
      try (Guard guard = own.lock("l").acquire()) {
        int count = counters.get("c", Counter.class).orElseThrow().count();
        counters.fenced(guard).upsert("c", new Counter(count + 1));
      }
    }
    return null;
  }

  @Test
  void aThreadOrAnOwnerEntersAgainAndNobodyElseDoes() throws Exception {
    Lock lock = service.lock("l");
    Guard outer = lock.acquire();
    try (Guard inner = service.lock("l").acquire()) {
      assertThat(inner.token()).isEqualTo(outer.token());
    }
    assertThat(new Started<>(lock::tryAcquire).get()).isEmpty();
    assertThat(lock.owner(new Owner()).tryAcquire()).isEmpty();
    assertThatThrownBy(lock.acquireAsync(Duration.ZERO)::join)
        .hasCauseInstanceOf(BusyException.class);
    outer.close();

    Lock owned = lock.owner(new Owner());
    try (Guard first = owned.acquire();
        Guard second = new Started<>(owned::acquire).get()) {
      assertThat(second.token()).isEqualTo(first.token()).isGreaterThan(outer.token());
    }
    assertThat(rival.lock("l").tryAcquire()).isPresent();
  }

  @Test
  void everyModeIsThere() {
    assertThat(service.lock("read").shared().tryAcquire()).isPresent();
    assertThat(rival.lock("read").shared().tryAcquire()).isPresent();
    assertThat(rival.lock("read").owner(new Owner()).tryAcquire()).isEmpty();

    Lock pool = service.lock("pool").permits(2);
    assertThat(List.of(pool.tryAcquire(), pool.tryAcquire())).allMatch(one -> one.isPresent());
    assertThat(pool.tryAcquire()).isEmpty();
    assertThatThrownBy(pool::shared).isInstanceOf(InvalidException.class);

    service.lock("job").minHold(Duration.ofHours(1)).acquire().close();
    assertThatThrownBy(() -> rival.lock("job").acquire(Duration.ofMillis(1)))
        .isInstanceOf(BusyException.class);
    service.lock("hung").maxHold(Duration.ofMillis(200)).acquire().lost().join();
  }

  @Test
  void anInterruptedOrCancelledWaiterLeavesTheQueue() throws Exception {
    Guard held = rival.lock("l").acquire();
    Started<Boolean> interrupted =
        new Started<>(
            () -> {
              assertThatThrownBy(service.lock("l")::acquire)
                  .isInstanceOf(WaitInterruptedException.class);
              return Thread.interrupted();
            });
    interrupted.waiting().thread.interrupt();
    assertThat(interrupted.get()).isTrue();
    CompletableFuture<Guard> cancelled = service.lock("l").acquireAsync();
    CompletableFuture<Guard> next = service.lock("l").acquireAsync();
    cancelled.cancel(false);
    held.close();
    try (Guard guard = next.get()) {
      assertThat(guard.token()).isGreaterThan(held.token());
    }
  }

  @Test
  void aGrantThatRacesItsCancellationIsReleased() throws Exception {
    for (int n = 0; n < 300; n++) {
      CompletableFuture<Guard> guard = service.lock("l").acquireAsync();
      guard
          .orTimeout(n * 7L, TimeUnit.MICROSECONDS)
          .thenAccept(Guard::close)
          .exceptionally(late -> null)
          .get();
    }
    assertThat(rival.lock("l").acquire().isHeld()).isTrue();
  }

  @Test
  void anInterruptedThreadStillWritesAndReleases() {
    try (Guard guard = service.lock("l").acquire()) {
      Thread.currentThread().interrupt();
      service.collection("items").fenced(guard).insert("k", Map.of());
    }
    assertThat(Thread.interrupted()).isTrue();
    assertThat(rival.lock("l").tryAcquire()).isPresent();
  }

  @Test
  void aLossCallsBackAndEndsTheFenceButAReleaseDoesNotCallBack() throws Exception {
    Guard released = service.lock("l").acquire();
    CompletableFuture<Void> never = released.lost();
    released.close();

    Guard guard = service.lock("l").acquire();
    CountDownLatch lost = new CountDownLatch(1);
    guard.onLost(lost::countDown);
    Documents elsewhere = rival.collection("items").fenced(Fence.parse(guard.fence().text()));
    elsewhere.insert("k", Map.of());
    assertThat(rival.lock("l").revoke()).isEqualTo(1);
    lost.await();
    assertThat(guard.isHeld()).isFalse();
    assertThatThrownBy(() -> elsewhere.delete("k")).isInstanceOf(LockLostException.class);
    assertThatThrownBy(guard::close).isInstanceOf(LockLostException.class);
    guard.close();
    assertThatThrownBy(() -> service.collection("items").fenced(released).delete("k"))
        .isInstanceOf(LockLostException.class);
    assertThat(never).isNotDone();
  }

  @Test
  void javasOwnInterfaceKeepsItsContract() throws Exception {
    JavaLock lock = service.lock("l").asJavaLock();
    assertThatThrownBy(lock::unlock).isInstanceOf(IllegalMonitorStateException.class);
    assertThat(lock.tryLock() && lock.tryLock(1, TimeUnit.DAYS)).isTrue();
    Started<Boolean> waiter =
        new Started<>(
            () -> {
              assertThatThrownBy(lock::lockInterruptibly).isInstanceOf(InterruptedException.class);
              return Thread.interrupted();
            });
    waiter.waiting().thread.interrupt();
    assertThat(waiter.get()).isFalse();
    service.lock("l").asJavaLock().unlock();
    assertThat(lock.guard().isHeld()).isTrue();
    lock.unlock();
    assertThat(rival.lock("l").tryAcquire()).isPresent();
  }
}
