package io.lockstead;

import java.time.Duration;
import java.util.List;
import java.util.concurrent.CompletableFuture;

/** The thread that stands for an election and does the leader's work. */
final class Candidate {
  /** Keeps work that fails at once from spinning, and gives other candidates their turn. */
  private static final Duration PAUSE_AFTER_FAILURE = Duration.ofSeconds(1);

  private enum Ending {
    FINISHED,
    LOST,
    FAILED
  }

  private final Election election;
  private final Election.Work work;
  private final CompletableFuture<Void> ended = new CompletableFuture<>();
  private volatile boolean isStopping;

  Candidate(Election election, Election.Work work) {
    this.election = election;
    this.work = work;
  }

  Background start(Duration shutdownTimeout) {
    Thread thread = Threads.daemon("lockstead-candidate", this::run);
    Runnable stop =
        () -> {
          isStopping = true;
          thread.interrupt();
        };
    return new Background(stop, List.of(thread), ended, shutdownTimeout);
  }

  private void run() {
    try {
      Ending last = Ending.LOST;
      while (!isStopping && last != Ending.FINISHED) {
        if (last == Ending.FAILED) {
          Thread.sleep(PAUSE_AFTER_FAILURE.toMillis());
        }
        last = lead(election.campaign());
      }
      ended.complete(null);
    } catch (InterruptedException | WaitInterruptedException stopped) {
      ended.complete(null);
    } catch (RuntimeException | Error failure) {
      ended.completeExceptionally(failure);
    }
  }

  private Ending lead(Term term) {
    try {
      if (!isStopping) {
        term.interruptingOnLoss(
            () -> {
              work.lead(term);
              return null;
            });
      }
      return term.isHeld() ? Ending.FINISHED : Ending.LOST;
    } catch (Exception | Error failure) {
      if (isStopping || !term.isHeld()) {
        return Ending.LOST;
      }
      Logs.LOG.error("the leader's work in {} has failed; it stands again", election, failure);
      return Ending.FAILED;
    } finally {
      resign(term);
    }
  }

  private static void resign(Term term) {
    try {
      term.close();
    } catch (LocksteadException failure) {
      Logs.LOG.warn("cannot resign, so the term has to run out: {}", failure.getMessage());
    }
  }
}
