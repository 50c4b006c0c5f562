package io.lockstead;

/** Stored data is damaged or from a newer version, or the native library does not fit. */
public final class IncompatibleException extends LocksteadException {
  private static final long serialVersionUID = 1;

  /** An exception with this message. */
  public IncompatibleException(String message) {
    super(message);
  }
}
