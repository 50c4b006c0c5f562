package io.lockstead;

/** The document, collection, run or file does not exist. */
public final class NotFoundException extends LocksteadException {
  private static final long serialVersionUID = 1;

  /** An exception with this message. */
  public NotFoundException(String message) {
    super(message);
  }
}
