package io.lockstead;

/** The lock is held by somebody else, or the wait for it ran out. */
public final class BusyException extends LocksteadException {
  private static final long serialVersionUID = 1;

  /** An exception with this message. */
  public BusyException(String message) {
    super(message);
  }
}
