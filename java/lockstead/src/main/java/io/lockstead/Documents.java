package io.lockstead;

import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Optional;
import java.util.concurrent.CompletableFuture;

/**
 * A collection of documents by key. A document is anything that Jackson maps to a JSON object, and
 * a key is usually a string. A write is durable when it returns, and returns the new revision.
 */
public final class Documents {
  final Service service;

  /** How requests name its fences. */
  final List<Object> fences;

  private final String name;

  Documents(Service service, String name, List<Object> fences) {
    this.service = service;
    this.name = name;
    this.fences = fences;
  }

  /** The collection's name. */
  public String name() {
    return name;
  }

  /**
   * The same collection, whose writes throw {@link LockLostException} once the lock has passed on.
   */
  public Documents fenced(Lease lease) {
    return fenced(lease.fence());
  }

  /** The same with a fence, which may have come from another process. */
  public Documents fenced(Fence fence) {
    List<Object> all = new ArrayList<>(fences);
    all.add(fence.reference);
    return new Documents(service, name, all);
  }

  /** The document with this key. A property named {@code _id} gets the key. */
  public <T> Optional<T> get(Object key, Class<T> type) {
    Reply reply = Calls.run(reading("Get", key, type));
    if (!reply.hasNext()) {
      return Optional.empty();
    }
    byte[] unusedRevision = reply.nextText();
    return Optional.of(json().read(reply.nextText(), type));
  }

  /** The same, in a form that can be {@linkplain #save saved}. */
  public <T> Optional<Stored<T>> getStored(Object key, Class<T> type) {
    Reply reply = Calls.run(reading("Get", key, type));
    return reply.hasNext() ? Optional.of(stored(key, type, reply)) : Optional.empty();
  }

  /**
   * Stores a new document.
   *
   * @throws ConflictException if the key is taken
   */
  public String insert(Object key, Object document) {
    return service.batch().insert(this, key, document).commit().get(0);
  }

  /** Stores a document in place of any other with this key. */
  public String upsert(Object key, Object document) {
    return service.batch().upsert(this, key, document).commit().get(0);
  }

  /**
   * Overwrites a document.
   *
   * @throws ConflictException if it is no longer at this revision
   */
  public String replace(Object key, Object document, String revision) {
    return service.batch().replace(this, key, document, revision).commit().get(0);
  }

  /**
   * Stores how {@code value} differs from what was read. Fields and BSON types that its class does
   * not know stay as they are.
   *
   * @throws ConflictException if the document has changed since it was read
   */
  public <T> Stored<T> save(Stored<T> read, T value) {
    byte[] text = json().toBytes(Objects.requireNonNull(value, "value"));
    Request request =
        writing("Save", read.key())
            .with("revision", read.revision())
            .with("before", json().write(read.original(json())))
            .with("after", json().write(value));
    return read.saved(Calls.run(request).next(String.class), text, value);
  }

  /** Deletes a document, and says whether there was one. */
  public boolean delete(Object key) {
    return Calls.run(writing("Delete", key)).next(Boolean.class);
  }

  /**
   * Deletes a document.
   *
   * @throws ConflictException if it is no longer at this revision
   */
  public void delete(Object key, String revision) {
    service.batch().delete(this, key, revision).commit();
  }

  /** The documents that meet a SQL++ condition, such as {@code team = $1 ORDER BY name LIMIT 9}. */
  public Query where(String condition, Object... parameters) {
    return new Query(Statement.of(service, name, condition, fences, parameters));
  }

  /** Every document, in key order. */
  public Query all() {
    return where("TRUE");
  }

  /** Waits for a document's lock and reads it, if it exists. The collection must be lockable. */
  public <T> Optional<LockedDocument<T>> getAndLock(Object key, Class<T> type) {
    return lockOnThisThread(key, type, locking(key, type));
  }

  /** The same as a future. Cancelling it leaves the queue. */
  public <T> CompletableFuture<Optional<LockedDocument<T>>> getAndLockAsync(
      Object key, Class<T> type) {
    return Calls.submit(
        locking(key, type),
        reply -> locked(key, type, reply, () -> {}),
        unwanted -> unwanted.ifPresent(LockedDocument::close));
  }

  /** Waits for a document's lock and reads it, storing {@code initial} first if there is none. */
  public <T> LockedDocument<T> getOrCreateAndLock(Object key, Class<T> type, T initial) {
    Request request = locking(key, type).with("initial", document(initial));
    return lockOnThisThread(key, type, request).orElseThrow();
  }

  @Override
  public String toString() {
    return "Documents(" + name + " in " + service.name() + ")";
  }

  /** How requests name one of its documents. */
  Object place(Object key) {
    return Map.of("collection", name, "key", json().key(key));
  }

  Object document(Object value) {
    return json().write(Objects.requireNonNull(value, "document"));
  }

  /** Requests name a collection only by its name, so another service's must be refused here. */
  void checkIn(Service other) {
    if (!service.reference.equals(other.reference)) {
      throw new InvalidException(
          "a commit stays within one service of one store, and " + this + " is not in " + other);
    }
  }

  private Json json() {
    return service.store.json;
  }

  private Request reading(String operation, Object key, Class<?> type) {
    Request request = service.request(operation).with("place", place(key));
    return request.with("with_key", json().wantsKey(type));
  }

  private Request writing(String operation, Object key) {
    return service.request(operation).with("place", place(key)).with("fences", fences);
  }

  private Request locking(Object key, Class<?> type) {
    return reading("LockDocument", key, type).with("fences", fences);
  }

  private <T> Stored<T> stored(Object key, Class<T> type, Reply reply) {
    String revision = reply.next(String.class);
    byte[] text = reply.nextText();
    return new Stored<>(key, revision, type, text, json().read(text, type));
  }

  private <T> Optional<LockedDocument<T>> lockOnThisThread(
      Object key, Class<T> type, Request request) {
    Runnable leave = service.store.lockedPlaces.enter(service, List.of(place(key)));
    Optional<LockedDocument<T>> locked = Optional.empty();
    try {
      locked = locked(key, type, Calls.runInterruptibly(request), leave);
      return locked;
    } finally {
      if (locked.isEmpty()) {
        leave.run();
      }
    }
  }

  private <T> Optional<LockedDocument<T>> locked(
      Object key, Class<T> type, Reply reply, Runnable leave) {
    if (!reply.hasNext()) {
      return Optional.empty();
    }
    Guard guard = Guard.of(reply, name + "/" + key, service);
    try {
      Stored<T> stored = stored(key, type, reply);
      guard.onClose = leave;
      return Optional.of(new LockedDocument<>(fenced(guard), guard, stored));
    } catch (RuntimeException misfit) {
      guard.close();
      throw misfit;
    }
  }
}
