package io.lockstead;

/** The store or the handle has been closed. Nothing was written. */
public final class ClosedException extends LocksteadException {
  private static final long serialVersionUID = 1;

  /** An exception with this message. */
  public ClosedException(String message) {
    super(message);
  }
}
