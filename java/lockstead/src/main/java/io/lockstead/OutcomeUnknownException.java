package io.lockstead;

/** A write was sent and no answer came. It may have been applied: read before you retry. */
public final class OutcomeUnknownException extends LocksteadException {
  private static final long serialVersionUID = 1;

  /** An exception with this message. */
  public OutcomeUnknownException(String message) {
    super(message);
  }
}
