package io.lockstead;

/** The document exists already or has changed. Nothing was written: read it again. */
public final class ConflictException extends LocksteadException {
  private static final long serialVersionUID = 1;

  /** An exception with this message. */
  public ConflictException(String message) {
    super(message);
  }
}
