package io.lockstead;

/** The input is wrong or past a limit. Fix it; a retry fails the same way. */
public final class InvalidException extends LocksteadException {
  private static final long serialVersionUID = 1;

  /** An exception with this message. */
  public InvalidException(String message) {
    super(message);
  }
}
