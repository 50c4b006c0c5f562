package io.lockstead;

import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.concurrent.CompletableFuture;
import java.util.function.Consumer;
import java.util.function.Function;

/**
 * Some locked documents, and the writes to them that are committed together. Transactions that
 * share a document wait for each other, and cannot deadlock. It is for one thread at a time.
 */
public final class Transaction implements AutoCloseable {
  private final Service service;
  private final long handle;
  private final Runnable leave;

  /** What each document was last read as, so that a write keeps the fields that its class lacks. */
  private final Map<Object, Read> reads = new HashMap<>();

  private boolean hasEnded;

  @SuppressWarnings("ArrayRecordComponent") // Nothing compares it.
  private record Read(byte[] text, Class<?> type) {}

  private Transaction(Service service, Reply begun, Runnable leave) {
    this.leave = leave;
    this.service = service;
    this.handle = begun.next(Long.class);
  }

  /** A document as this transaction sees it, its own writes included. */
  public <T> Optional<T> get(Documents collection, Object key, Class<T> type) {
    Json json = service.store.json;
    Reply reply = Calls.run(request("Read", collection, key).with("with_key", json.wantsKey(type)));
    if (!reply.hasNext()) {
      return Optional.empty();
    }
    byte[] text = reply.nextText();
    T value = json.read(text, type);
    reads.put(collection.place(key), new Read(text, type));
    return Optional.of(value);
  }

  /**
   * Stores a document at the commit. If it was read here as the same class, this {@linkplain
   * Documents#save saves} it; otherwise it overwrites.
   */
  public void put(Documents collection, Object key, Object document) {
    Object after = collection.document(document);
    Read read = reads.get(collection.place(key));
    if (read == null || !read.type().isInstance(document)) {
      stage(collection, key, Map.of("Put", after));
      reads.remove(collection.place(key));
      return;
    }
    Json json = service.store.json;
    Object before = json.write(json.read(read.text(), read.type()));
    stage(collection, key, Map.of("Merge", List.of(before, after)));
    reads.put(collection.place(key), new Read(json.toBytes(document), read.type()));
  }

  /** Deletes a document at the commit. */
  public void delete(Documents collection, Object key) {
    stage(collection, key, "Delete");
    reads.remove(collection.place(key));
  }

  /**
   * Applies all of the writes or none, and releases the locks.
   *
   * @throws LockLostException if a document's lock was lost, and so nothing was written
   * @throws ConflictException if a plain writer changed a document of a collection that is not
   *     lockable
   */
  public void commit() {
    end(true);
  }

  /** Releases the locks and writes nothing, unless it has been committed. */
  @Override
  public void close() {
    if (hasEnded) {
      return;
    }
    try {
      end(false);
    } catch (ClosedException expected) {
      // Closing the store has ended it.
    }
  }

  private void end(boolean commit) {
    if (!hasEnded) {
      hasEnded = true;
      leave.run();
    }
    Calls.run(new Request("End").with("transaction", handle).with("commit", commit));
  }

  private void stage(Documents collection, Object key, Object change) {
    Request request = request("Stage", collection, key);
    Calls.run(request.with("fences", collection.fences).with("change", change));
  }

  private Request request(String operation, Documents collection, Object key) {
    collection.checkIn(service);
    return new Request(operation).with("transaction", handle).with("place", collection.place(key));
  }

  /** Names a transaction's documents. It is for one thread. */
  public static final class Builder {
    private final Service service;
    private final List<Object> places = new ArrayList<>();
    private final List<Object> fences = new ArrayList<>();

    Builder(Service service) {
      this.service = service;
    }

    /** Adds documents, which need not exist. */
    public Builder on(Documents collection, Object... keys) {
      collection.checkIn(service);
      fences.addAll(collection.fences);
      for (Object key : keys) {
        places.add(collection.place(key));
      }
      return this;
    }

    /** Runs the work once, and commits unless it throws or has ended the transaction itself. */
    public void run(Consumer<Transaction> work) {
      call(
          transaction -> {
            work.accept(transaction);
            return null;
          });
    }

    /** The same for work that has a result. */
    public <T> T call(Function<Transaction, T> work) {
      try (Transaction transaction = begin()) {
        T result = work.apply(transaction);
        if (!transaction.hasEnded) {
          transaction.commit();
        }
        return result;
      }
    }

    /** Waits for the documents' locks and reads them. The caller commits and closes. */
    public Transaction begin() {
      Runnable leave = service.store.lockedPlaces.enter(service, places);
      try {
        return new Transaction(service, Calls.runInterruptibly(request()), leave);
      } catch (RuntimeException failure) {
        leave.run();
        throw failure;
      }
    }

    /** The same as a future. Cancelling it leaves the queues. */
    public CompletableFuture<Transaction> beginAsync() {
      return Calls.submit(
          request(), begun -> new Transaction(service, begun, () -> {}), Transaction::close);
    }

    private Request request() {
      return service.request("Begin").with("places", places).with("fences", fences);
    }
  }
}
