package io.lockstead;

/** The lock is no longer held. Stop the work that it guarded; a fenced write was not applied. */
public final class LockLostException extends LocksteadException {
  private static final long serialVersionUID = 1;

  /** An exception with this message. */
  public LockLostException(String message) {
    super(message);
  }
}
