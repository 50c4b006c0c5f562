package io.lockstead.mongodb;

import com.mongodb.MongoCommandException;
import com.mongodb.client.ClientSession;
import com.mongodb.client.MongoClient;
import io.lockstead.DriverFence;
import io.lockstead.Fence;
import io.lockstead.InvalidException;
import io.lockstead.Lease;
import io.lockstead.LockLostException;
import io.lockstead.Service;
import java.util.Objects;
import java.util.UUID;
import org.bson.BsonDocument;

/**
 * Fences the transactions that an application runs through MongoDB's own driver.
 *
 * <pre>{@code
 * MongoFence fence = new MongoFence(catalog, client);
 * try (Guard guard = catalog.lock("quota").acquire(); ClientSession session = client.startSession()) {
 *   session.withTransaction(() -> {
 *     fence.enforce(session, guard);
 *     return datasets.insertOne(session, dataset);
 *   });
 * }
 * }</pre>
 */
public final class MongoFence {
  private final Service service;
  private final MongoClient client;

  /**
   * The client must reach the service's own deployment, and be allowed to write to its database.
   */
  public MongoFence(Service service, MongoClient client) {
    this.service = Objects.requireNonNull(service);
    this.client = Objects.requireNonNull(client);
  }

  /**
   * Makes sure that the session's transaction cannot commit after the lock has passed on. Call it
   * first in each attempt, and commit before you release the lock.
   *
   * @throws LockLostException if the lock has passed on already
   */
  public void enforce(ClientSession session, Lease lease) {
    enforce(session, lease.fence());
  }

  /** The same with a fence, which may have come from another process. */
  public void enforce(ClientSession session, Fence fence) {
    if (!session.hasActiveTransaction()) {
      throw new InvalidException("the session has no transaction to fence; start one first");
    }
    UUID id = session.getServerSession().getIdentifier().getBinary("id").asUuid();
    DriverFence statement = service.driverFence(fence, id);
    try {
      BsonDocument command = BsonDocument.parse(statement.command());
      client.getDatabase(statement.database()).runCommand(session, command);
    } catch (MongoCommandException failure) {
      if (failure.getErrorCode() != statement.refusalCode()) {
        throw failure;
      }
      LockLostException lost =
          new LockLostException("the store refused the fence: the lock is no longer held");
      lost.initCause(failure);
      throw lost;
    }
  }
}
