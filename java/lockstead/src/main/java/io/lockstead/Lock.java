package io.lockstead;

import java.time.Duration;
import java.time.temporal.ChronoUnit;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Optional;
import java.util.concurrent.CompletableFuture;

/**
 * A named lock, and how to ask for it. Each setting returns a new one, and making one does no I/O.
 *
 * <p>A thread that holds it may acquire it again, and it is released with that thread's last guard.
 * So give a guard that goes to another thread an {@link #owner} of its own. Futures and permits are
 * reentrant only for an owner that is named.
 */
public final class Lock {
  static final Duration FOR_EVER = ChronoUnit.FOREVER.getDuration();

  private final Service service;
  private final String name;
  private final Map<String, Object> settings;

  Lock(Service service, String name) {
    this(service, Objects.requireNonNull(name, "name"), Map.of());
  }

  private Lock(Service service, String name, Map<String, Object> settings) {
    this.service = service;
    this.name = name;
    this.settings = settings;
  }

  /** How long others wait for this holder once it stops renewing; 45 s by default. */
  public Lock lease(Duration lease) {
    return with("lease", lease);
  }

  /** Stops renewing after this long, so that a holder that hangs loses the lock. */
  public Lock maxHold(Duration limit) {
    return with("max_hold", limit);
  }

  /** Keeps others out for this long after the grant, even if the holder releases or dies sooner. */
  public Lock minHold(Duration minimum) {
    return with("min_hold", minimum);
  }

  /** Holds the lock together with other shared holders, and apart from exclusive ones. */
  public Lock shared() {
    return with("shared", true);
  }

  /** Takes one of so many places. All who use the lock at one time must name the same number. */
  public Lock permits(int permits) {
    return with("permits", permits);
  }

  /** Makes the lock reentrant for this owner, in place of the thread. */
  public Lock owner(Owner owner) {
    return with("owner", owner.id);
  }

  /** What operators see this holder as. */
  public Lock label(String label) {
    return with("label", label);
  }

  /**
   * Waits for its turn, however long that takes.
   *
   * @throws WaitInterruptedException if the thread is interrupted, which leaves the queue
   */
  public Guard acquire() {
    return acquire(FOR_EVER);
  }

  /**
   * Waits for its turn. If by the timeout only holders that look dead are in the way, it watches
   * them to the end of their lease.
   *
   * @throws BusyException if the time runs out
   */
  public Guard acquire(Duration timeout) {
    return Guard.of(Calls.runInterruptibly(forThisThread(timeout)), name, service);
  }

  /** Takes the lock if nobody alive is in the way. A holder that looks dead is watched first. */
  public Optional<Guard> tryAcquire() {
    return tryAcquire(Duration.ZERO);
  }

  /** The same as {@link #acquire(Duration)}, and empty if the time runs out. */
  public Optional<Guard> tryAcquire(Duration timeout) {
    try {
      return Optional.of(acquire(timeout));
    } catch (BusyException busy) {
      return Optional.empty();
    }
  }

  /** Waits for its turn without a thread. Cancelling this future leaves the queue. */
  public CompletableFuture<Guard> acquireAsync() {
    return acquireAsync(FOR_EVER);
  }

  /** The same, and fails with {@link BusyException} if the time runs out. */
  public CompletableFuture<Guard> acquireAsync(Duration timeout) {
    return Calls.submit(
        request(timeout), granted -> Guard.of(granted, name, service), Guard::close);
  }

  /**
   * Deposes every holder, whose fenced writes are refused from now on, and returns how many.
   *
   * @throws NotFoundException if there is none
   */
  public int revoke() {
    return Calls.run(service.request("Revoke").with("name", name)).next(Integer.class);
  }

  /** The same lock behind Java's own interface. */
  public JavaLock asJavaLock() {
    return new JavaLock(this);
  }

  @Override
  public String toString() {
    return "Lock(" + name + " in " + service.name() + ")";
  }

  Guard acquireUninterruptibly(Duration timeout) {
    return Guard.of(Calls.run(forThisThread(timeout)), name, service);
  }

  /** Equal for two that are the same lock in the same mode. */
  Object identity() {
    return List.of(service.reference, name, settings.containsKey("shared"));
  }

  private Request forThisThread(Duration timeout) {
    Request request = request(timeout);
    boolean isThreads = !settings.containsKey("owner") && !settings.containsKey("permits");
    return isThreads ? request.with("owner", Owner.ofCurrentThread().id) : request;
  }

  private Request request(Duration timeout) {
    Request request = service.request("Acquire").with("name", name).withAll(settings);
    return request.with("within", Objects.requireNonNull(timeout, "timeout"));
  }

  private Lock with(String setting, Object value) {
    Map<String, Object> changed = new HashMap<>(settings);
    changed.put(setting, Objects.requireNonNull(value, setting));
    if (changed.containsKey("shared") && changed.containsKey("permits")) {
      throw new InvalidException("a lock is either shared or has permits");
    }
    return new Lock(service, name, changed);
  }
}
