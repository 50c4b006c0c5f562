package io.lockstead;

/** Other requests are using the memory that this one needs. Retry later. */
public final class OverloadedException extends LocksteadException {
  private static final long serialVersionUID = 1;

  /** An exception with this message. */
  public OverloadedException(String message) {
    super(message);
  }
}
