package io.lockstead;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatThrownBy;

import io.lockstead.TaskFailure.Consequence;
import java.time.Duration;
import java.util.Map;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.LinkedBlockingQueue;
import org.junit.jupiter.api.Test;

/** Elections and workflows. */
class BackgroundTest extends WithStore {
  private final BlockingQueue<String> events = new LinkedBlockingQueue<>();

  private void workUntilInterrupted(String who) {
    events.add(who + " starts");
    try {
      new CountDownLatch(1).await();
    } catch (InterruptedException expected) {
      events.add(who + " stops");
    }
  }

  @Test
  void aLeaderStopsBeforeItsSuccessorStarts() throws Exception {
    service.election("e").identity("ada").start(term -> workUntilInterrupted("ada"));
    assertThat(events.take()).isEqualTo("ada starts");
    Election second = rival.election("e").identity("bob");
    Background bob = second.start(term -> workUntilInterrupted("bob"));
    assertThat(second.leader().map(Leader::identity)).contains("ada");
    store.close();
    assertThat(events.take() + ", " + events.take()).isEqualTo("ada stops, bob starts");
    bob.close();
    assertThat(events).containsExactly("bob stops");
    assertThat(second.leader()).isEmpty();
    assertThat(second.failure()).isEmpty();
  }

  @Test
  void aCandidateStandsAgainAfterAFailureAndEndsWithItsWork() {
    Election.Work failsOnce =
        term -> {
          service.collection("terms").fenced(term).insert(term.token(), Map.of());
          if (service.collection("terms").all().count() == 1) {
            throw new IllegalStateException("as planned");
          }
        };
    service.election("e").start(failsOnce).await();
    assertThat(service.collection("terms").all().count()).isEqualTo(2);
    assertThatThrownBy(service.election("").start(failsOnce)::await)
        .isInstanceOf(InvalidException.class);
  }

  @Test
  void aCampaignCanBeAwaitedOrWithdrawn() throws Exception {
    Term first = service.election("e").campaign();
    rival.election("e").campaignAsync().cancel(false);
    CompletableFuture<Term> next = rival.election("e").identity("bob").campaignAsync();
    first.close();
    try (Term term = next.get()) {
      assertThat(term.leader().identity()).isEqualTo("bob");
    }
  }

  @Test
  void tasksSeeTheirInputsAndTheirParents() throws Exception {
    Worker.Handler<Integer> add =
        (attempt, n) -> {
          attempt.progress(50, "half");
          if (attempt.number() == 1) {
            throw new AssertionError("half a pair: \uD83D");
          }
          int bonus = attempt.runInput(Integer.class).orElseThrow();
          return n + bonus + attempt.result("a", Integer.class).orElse(0);
        };
    rival.workflows().worker().handle("add", 2, Integer.class, add).start();
    Task first = Task.of("a", "add").input(1).backoff(Duration.ofMillis(1));
    Task second = Task.of("b", "add").input(2).backoff(Duration.ZERO).after("a");
    Run run = service.workflows().submit("r", Graph.of(first, second).input(10));
    assertThat(run.awaitAsync().get().state()).isEqualTo(RunStatus.State.SUCCEEDED);
    assertThat(run.result("b", Integer.class)).contains(23);
    assertThatThrownBy(() -> service.workflows().submit("r", Graph.of(first)))
        .isInstanceOf(ConflictException.class);
    run.remove();
    assertThatThrownBy(run::status).isInstanceOf(NotFoundException.class);
  }

  @Test
  void aFailureSaysWhatFollows() {
    Worker.Handler<Integer> refuse =
        (attempt, n) -> {
          throw new TaskFailure(Consequence.CONTINUE, "no");
        };
    service.workflows().worker().handle("t", 1, Integer.class, refuse).start();
    String file =
        "[[tasks]]\nid='a'\ntype='t'\n[[tasks]]\nid='b'\ntype='t'\nafter=['a']\ninput='text'";
    RunStatus status = service.workflows().submit(Graph.parse(file)).await();
    assertThat(status.state()).isEqualTo(RunStatus.State.FAILED);
    assertThat(status.tasks()).extracting(RunStatus.TaskStatus::attempts).containsExactly(1, 1);
    assertThat(status.tasks().get(1).error().orElseThrow()).contains("does not fit");
    assertThatThrownBy(service.workflows().worker().handle("t", 0, Integer.class, refuse)::start)
        .isInstanceOf(InvalidException.class);
  }

  @Test
  void aCancelledAttemptIsInterruptedAndAClosingStoreFinishesTheNext() throws Exception {
    CountDownLatch isClosing = new CountDownLatch(1);
    Worker.Handler<Boolean> handler =
        (attempt, hangs) -> {
          if (hangs) {
            workUntilInterrupted("hung");
          } else {
            events.add("next starts");
            isClosing.await();
            service.collection("done").fenced(attempt).insert("k", Map.of());
          }
          return null;
        };
    service.workflows().worker().handle("t", 1, Boolean.class, handler).start();
    Run hung = rival.workflows().submit(Graph.of(Task.of("a", "t").input(true)));
    assertThat(events.take()).isEqualTo("hung starts");
    Run next = rival.workflows().submit(Graph.of(Task.of("a", "t").input(false)));
    hung.cancel();
    assertThat(events.take() + ", " + events.take()).isEqualTo("hung stops, next starts");

    Started<Boolean> closing =
        new Started<>(
            () -> {
              store.close();
              return true;
            });
    assertThat(closing.waiting()).isNotDone();
    isClosing.countDown();
    assertThat(closing.get()).isTrue();
    assertThat(next.status().state()).isEqualTo(RunStatus.State.SUCCEEDED);
  }
}
