package io.lockstead;

/**
 * A document as it was read, which can be {@linkplain Documents#save saved}.
 *
 * @param <T> the class of its value
 */
public final class Stored<T> {
  private final Object key;
  private final String revision;
  private final Class<T> type;
  private final byte[] text;
  private final T value;

  Stored(Object key, String revision, Class<T> type, byte[] text, T value) {
    this.key = key;
    this.revision = revision;
    this.type = type;
    this.text = text;
    this.value = value;
  }

  /** The key that it was read by. */
  public Object key() {
    return key;
  }

  /** What a conditional write must name. It is opaque, and valid in one store. */
  public String revision() {
    return revision;
  }

  /** Its value. */
  public T value() {
    return value;
  }

  @Override
  public String toString() {
    return "Stored(" + key + " at " + revision + ")";
  }

  /** The value as it was read, which the caller may have changed in place since. */
  T original(Json json) {
    return json.read(text, type);
  }

  Stored<T> saved(String newRevision, byte[] newText, T newValue) {
    return new Stored<>(key, newRevision, type, newText, newValue);
  }
}
