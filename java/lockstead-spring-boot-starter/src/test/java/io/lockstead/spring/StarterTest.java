package io.lockstead.spring;

import static org.assertj.core.api.Assertions.assertThat;

import io.lockstead.Owner;
import io.lockstead.Service;
import io.lockstead.Store;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.concurrent.CopyOnWriteArrayList;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.atomic.AtomicInteger;
import net.javacrumbs.shedlock.core.LockProvider;
import net.javacrumbs.shedlock.spring.annotation.EnableSchedulerLock;
import net.javacrumbs.shedlock.spring.annotation.SchedulerLock;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;
import org.springframework.beans.factory.DisposableBean;
import org.springframework.boot.autoconfigure.AutoConfigurations;
import org.springframework.boot.health.contributor.HealthIndicator;
import org.springframework.boot.health.contributor.Status;
import org.springframework.boot.test.context.FilteredClassLoader;
import org.springframework.boot.test.context.runner.ApplicationContextRunner;
import org.springframework.context.SmartLifecycle;
import org.springframework.context.annotation.Bean;
import org.springframework.context.annotation.Configuration;
import org.springframework.integration.support.locks.LockRegistry;

class StarterTest {
  private final ApplicationContextRunner bare =
      new ApplicationContextRunner()
          .withConfiguration(AutoConfigurations.of(LocksteadAutoConfiguration.class))
          .withPropertyValues("spring.application.name=catalog");
  private final ApplicationContextRunner inMemory =
      bare.withPropertyValues("lockstead.url=memory:");

  @TempDir Path folder;

  @Test
  void itNeedsAUrlAndNoOtherLibrary() {
    bare.run(context -> assertThat(context).getFailure().hasMessageContaining("lockstead.url"));
    inMemory
        .withClassLoader(
            new FilteredClassLoader(HealthIndicator.class, LockRegistry.class, LockProvider.class))
        .withPropertyValues("lockstead.service=shop")
        .run(context -> assertThat(context.getBean(Service.class).name()).isEqualTo("shop"));
  }

  @Test
  void healthFollowsTheStorageAndTheStore() throws Exception {
    Path manifest = Files.writeString(folder.resolve("m.toml"), "[services.catalog.collections.c]");
    inMemory
        .withPropertyValues("lockstead.manifest=file:" + manifest)
        .run(
            context -> {
              HealthIndicator indicator = context.getBean(HealthIndicator.class);
              context.getBean(Service.class).awaitReady();
              assertThat(indicator.health().getStatus()).isEqualTo(Status.UP);
              context.getBean(Store.class).close();
              assertThat(indicator.health().getStatus()).isEqualTo(Status.DOWN);
            });
  }

  @Test
  void theRegistrysLocksExcludeOtherThreads() {
    inMemory.run(
        context -> {
          LocksteadLockRegistry registry = context.getBean(LocksteadLockRegistry.class);
          var rival = context.getBean(Service.class).lock("k").owner(new Owner());
          assertThat(registry.executeLocked("k", () -> rival.tryAcquire().isPresent())).isFalse();
          assertThat(rival.tryAcquire()).isPresent();
        });
  }

  /** A job under ShedLock's own annotation. */
  public static class Job {
    private final AtomicInteger runs = new AtomicInteger();

    @SchedulerLock(name = "nightly", lockAtLeastFor = "1h")
    public void nightly() {
      runs.incrementAndGet();
    }

    @SchedulerLock(name = "often")
    public void often() {
      runs.addAndGet(10);
    }

    public int runs() {
      return runs.get();
    }
  }

  @Configuration
  @EnableSchedulerLock(defaultLockAtMostFor = "2h")
  static class Jobs {
    @Bean
    Job job() {
      return new Job();
    }
  }

  @Test
  void shedLocksMinimumOutlastsTheApplication() {
    ApplicationContextRunner runner =
        bare.withPropertyValues("lockstead.url=" + folder.resolve("store.db"))
            .withUserConfiguration(Jobs.class);
    for (int expected : List.of(21, 20)) {
      runner.run(
          context -> {
            Job job = context.getBean(Job.class);
            for (int tick = 0; tick < 2; tick++) {
              job.nightly();
              job.often();
            }
            assertThat(job.runs()).isEqualTo(expected);
          });
    }
  }

  /** It stops in about the phase that a web server does. */
  private record Server(List<String> events) implements SmartLifecycle {
    @Override
    public void start() {}

    @Override
    public void stop() {
      events.add("server stopped");
    }

    @Override
    public boolean isRunning() {
      return !events.contains("server stopped");
    }
  }

  @Test
  void aLeaderStopsAfterTheServerAndBeforeAnyBeanIsDestroyed() {
    List<String> events = new CopyOnWriteArrayList<>();
    CountDownLatch leads = new CountDownLatch(1);
    inMemory
        .withBean(SmartLifecycle.class, () -> new Server(events))
        .withBean(DisposableBean.class, () -> () -> events.add("bean destroyed"))
        .run(
            context -> {
              context
                  .getBean(Service.class)
                  .election("e")
                  .start(
                      term -> {
                        try {
                          leads.countDown();
                          new CountDownLatch(1).await();
                        } finally {
                          events.add("leader stopped");
                        }
                      });
              leads.await();
            });
    assertThat(events).containsExactly("server stopped", "leader stopped", "bean destroyed");
  }
}
