package io.lockstead;

import static java.util.concurrent.TimeUnit.NANOSECONDS;

import com.fasterxml.jackson.databind.ObjectMapper;
import java.nio.file.Path;
import java.time.Duration;
import java.util.List;
import java.util.Objects;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.atomic.AtomicBoolean;
import java.util.function.Consumer;
import java.util.function.Supplier;
import java.util.stream.IntStream;

/**
 * A connection to an embedded file, MongoDB or Couchbase. Open one and share it.
 *
 * <p>Close it before the JVM exits, or its locks stay taken until their leases have run out.
 */
public final class Store implements AutoCloseable {
  static final Duration DEFAULT_SHUTDOWN_TIMEOUT = Duration.ofSeconds(30);

  final long handle;
  final Json json;
  final Duration shutdownTimeout;
  final OpenLeases openLeases = new OpenLeases();
  final LockedPlaces lockedPlaces = new LockedPlaces();

  private final Set<Background> background = ConcurrentHashMap.newKeySet();
  private final AtomicBoolean isClosed = new AtomicBoolean();

  private Store(long handle, Json json, Duration shutdownTimeout) {
    this.handle = handle;
    this.json = json;
    this.shutdownTimeout = shutdownTimeout;
  }

  /** Opens a store with the default settings; see {@link Builder#open}. */
  public static Store open(String url) {
    return builder().open(url);
  }

  /** The default settings, to be changed. */
  public static Builder builder() {
    return new Builder();
  }

  /** One service's documents, locks and workflows, which no other service shares. */
  public Service service(String name) {
    return new Service(this, name);
  }

  /**
   * Stops every worker and candidate that was started here, and waits for them for up to the
   * shutdown timeout. The store stays open.
   *
   * @throws UnavailableException if some are still at work by then
   */
  public void stopBackground() {
    Background.closeAll(List.copyOf(background), shutdownTimeout);
  }

  /**
   * {@linkplain #stopBackground Stops background work}, and waits for other threads to close their
   * guards and terms, and for writes and transactions that are under way. After that or the
   * shutdown timeout, it releases every lock and closes the connections. A second call does
   * nothing.
   *
   * @throws UnavailableException if work was cut short, or a lock is left to expire
   */
  @Override
  public void close() {
    if (isClosed.getAndSet(true)) {
      return;
    }
    long began = System.nanoTime();
    Supplier<Duration> left =
        () -> shutdownTimeout.minusSeconds(NANOSECONDS.toSeconds(System.nanoTime() - began));
    boolean hasStopped = Background.stopAll(List.copyOf(background), shutdownTimeout);
    boolean hasDrained = openLeases.drain(left.get());
    Request close = new Request("Close").with("store", handle).with("within", left.get());
    if (hasStopped && hasDrained) {
      Calls.run(close);
      return;
    }
    LocksteadException cutShort =
        Background.stillAtWork(hasStopped ? "a guard or term" : Background.WHAT, shutdownTimeout);
    try {
      Calls.run(close);
    } catch (LocksteadException also) {
      cutShort.addSuppressed(also);
    }
    throw cutShort;
  }

  /** Leaves out the URL, which may hold a password. */
  @Override
  public String toString() {
    return isClosed.get() ? "Store(closed)" : "Store(open)";
  }

  @SuppressWarnings("FutureReturnValueIgnored") // The work reports its own failure.
  Background track(Background work) {
    background.add(work);
    work.ended().whenComplete((nothing, failure) -> background.remove(work));
    return work;
  }

  /** How to open a {@link Store}. It is for one thread. */
  public static final class Builder {
    private final Request request = new Request("Open").deep();
    private Consumer<ObjectMapper> configureMapper = mapper -> {};
    private Duration shutdownTimeout = DEFAULT_SHUTDOWN_TIMEOUT;

    private Builder() {}

    /** Declares storage from a file. With a manifest, an undeclared collection is an error. */
    public Builder manifest(Path file) {
      request.with("manifest_file", file.toString()).with("manifest_bytes", null);
      return this;
    }

    /** The same from a file's bytes, such as those of a resource on the class path. */
    public Builder manifest(byte[] file) {
      List<Integer> bytes =
          IntStream.range(0, file.length).mapToObj(at -> file[at] & 0xFF).toList();
      request.with("manifest_bytes", bytes).with("manifest_file", null);
      return this;
    }

    /** Which copy of each service's data to use. The default is {@code main}. */
    public Builder environment(String name) {
      request.with("environment", Objects.requireNonNull(name));
      return this;
    }

    /** How long one call may take. The default, 30 s, outlasts a MongoDB failover. */
    public Builder callTimeout(Duration timeout) {
      request.with("call_timeout", Objects.requireNonNull(timeout));
      return this;
    }

    /** How long closing waits for work that is under way; 30 s by default. */
    public Builder shutdownTimeout(Duration timeout) {
      shutdownTimeout = Objects.requireNonNull(timeout);
      return this;
    }

    /** Changes the Jackson mapper of documents, keys, parameters, inputs and results. */
    public Builder mapper(Consumer<ObjectMapper> configure) {
      configureMapper = configureMapper.andThen(configure);
      return this;
    }

    /**
     * Opens a path, {@code file:PATH}, {@code memory:}, {@code mongodb://…}, {@code
     * mongodb+srv://…}, {@code couchbase://…} or {@code couchbases://…}. Opening creates nothing.
     */
    public Store open(String url) {
      request.with("url", Objects.requireNonNull(url, "url"));
      request.with("version", NativeLibrary.version());
      Json json = Json.forValues(configureMapper);
      Logs.syncLevel();
      return new Store(Calls.runInterruptibly(request).next(Long.class), json, shutdownTimeout);
    }
  }
}
