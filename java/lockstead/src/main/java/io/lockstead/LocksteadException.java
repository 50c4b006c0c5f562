package io.lockstead;

/** A failure. Its class says what to do about it, and its message holds no secret. */
public abstract class LocksteadException extends RuntimeException {
  private static final long serialVersionUID = 1;

  LocksteadException(String message) {
    super(message);
  }

  /** The exception for one of the Rust library's kinds of error. */
  static LocksteadException of(String kind, String message) {
    return switch (kind) {
      case "Invalid" -> new InvalidException(message);
      case "NotFound" -> new NotFoundException(message);
      case "Conflict" -> new ConflictException(message);
      case "Duplicate" -> new DuplicateException(message);
      case "Busy" -> new BusyException(message);
      case "LockLost" -> new LockLostException(message);
      case "Unavailable" -> new UnavailableException(message);
      case "OutcomeUnknown" -> new OutcomeUnknownException(message);
      case "Denied" -> new DeniedException(message);
      case "Incompatible" -> new IncompatibleException(message);
      case "Closed" -> new ClosedException(message);
      case "Overloaded" -> new OverloadedException(message);
      case "TooLarge" -> new TooLargeException(message);
      default -> new InternalException(message);
    };
  }

  LocksteadException causedBy(Throwable cause) {
    initCause(cause);
    return this;
  }
}
