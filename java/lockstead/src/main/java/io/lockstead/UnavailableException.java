package io.lockstead;

/** The store did not answer. Nothing was written, so it is safe to retry. */
public final class UnavailableException extends LocksteadException {
  private static final long serialVersionUID = 1;

  /** An exception with this message. */
  public UnavailableException(String message) {
    super(message);
  }
}
