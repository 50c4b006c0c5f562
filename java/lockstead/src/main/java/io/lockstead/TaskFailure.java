package io.lockstead;

import java.util.Objects;

/** Thrown by a handler to say what follows its failure. After any other exception it is retried. */
public final class TaskFailure extends RuntimeException {
  private static final long serialVersionUID = 1;

  /** What follows from a failed attempt. */
  public enum Consequence {
    /** Another attempt, while the task has retries left. */
    RETRY,
    /** No further attempt, and then what the task says about its failure. */
    GIVE_UP,
    /** No further attempt, and the run goes on. */
    CONTINUE,
    /** No further attempt, and the run stops. */
    STOP,
    /** The work never began, so this was no attempt, and the task is ready again. */
    NOT_STARTED
  }

  private final Consequence consequence;

  /** A failure, with the message that the run's status shows. */
  public TaskFailure(Consequence consequence, String message) {
    super(Objects.requireNonNull(message));
    this.consequence = Objects.requireNonNull(consequence);
  }

  /** What follows. */
  public Consequence consequence() {
    return consequence;
  }
}
