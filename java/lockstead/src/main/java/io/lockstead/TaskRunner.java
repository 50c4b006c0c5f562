package io.lockstead;

import static java.nio.charset.StandardCharsets.UTF_8;

import io.lockstead.TaskFailure.Consequence;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.Objects;

/** Runs a handler for each attempt that the Rust library passes on, and tells it the ending. */
final class TaskRunner<I> {
  private final Service service;
  private final Class<I> inputType;
  private final Worker.Handler<I> handler;

  TaskRunner(Service service, Class<I> inputType, Worker.Handler<I> handler) {
    this.service = service;
    this.inputType = Objects.requireNonNull(inputType);
    this.handler = Objects.requireNonNull(handler);
  }

  /** Returns once the worker has ended. */
  void runAll(Request nextAttempt) {
    for (Reply next = Calls.run(nextAttempt); next.hasNext(); next = Calls.run(nextAttempt)) {
      Attempt attempt = new Attempt(service, next);
      Object ending = run(attempt);
      attempt.markEnded();
      Calls.run(attempt.request("EndAttempt").with("ending", ending));
    }
  }

  /** Catches everything, since an attempt without an ending would be renewed for ever. */
  private Object run(Attempt attempt) {
    // An input or a result that does not fit would not fit in another attempt either.
    Consequence ifItFails = Consequence.GIVE_UP;
    try {
      I input = attempt.input(inputType);
      ifItFails = Consequence.RETRY;
      Object result = attempt.interruptingOnLoss(() -> handler.handle(attempt, input));
      ifItFails = Consequence.GIVE_UP;
      return Map.of("Result", service.store.json.write(result));
    } catch (TaskFailure failure) {
      return failure(failure.consequence(), failure.getMessage());
    } catch (Throwable failure) {
      if (attempt.isHeld()) {
        Logs.LOG.warn("{} has failed", attempt, failure);
      }
      return failure(ifItFails, failure.toString());
    }
  }

  private static Object failure(Consequence consequence, String message) {
    // Half of a surrogate pair becomes a question mark, so that no message is refused.
    String wellFormed = new String(message.getBytes(UTF_8), UTF_8);
    return Map.of("Failure", List.of(consequence.name().toLowerCase(Locale.ROOT), wellFormed));
  }
}
