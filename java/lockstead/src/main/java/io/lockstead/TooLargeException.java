package io.lockstead;

/** The request needs more memory than any one may have. Nothing was written. */
public final class TooLargeException extends LocksteadException {
  private static final long serialVersionUID = 1;

  /** An exception with this message. */
  public TooLargeException(String message) {
    super(message);
  }
}
