package io.lockstead;

/** A unique index already holds the value. Nothing was written. */
public final class DuplicateException extends LocksteadException {
  private static final long serialVersionUID = 1;

  /** An exception with this message. */
  public DuplicateException(String message) {
    super(message);
  }
}
