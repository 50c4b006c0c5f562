package io.lockstead.servers;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatThrownBy;

import com.mongodb.client.ClientSession;
import com.mongodb.client.MongoClient;
import com.mongodb.client.MongoClients;
import com.mongodb.client.MongoCollection;
import com.mongodb.client.model.Updates;
import io.lockstead.Guard;
import io.lockstead.InvalidException;
import io.lockstead.LockLostException;
import io.lockstead.Service;
import io.lockstead.Store;
import io.lockstead.mongodb.MongoFence;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.time.Duration;
import java.util.Map;
import org.bson.Document;
import org.junit.jupiter.api.Test;

/** Transactions of MongoDB's own driver, under a lock. */
class OwnTransactionTest {
  private static MongoCollection<Document> accounts(MongoClient client) {
    return client.getDatabase("theirs").getCollection("accounts");
  }

  private static void writeOwner(
      Service service, MongoClient client, Guard guard, String owner, Runnable beforeCommit) {
    try (ClientSession session = client.startSession()) {
      session.withTransaction(
          () -> {
            new MongoFence(service, client).enforce(session, guard);
            accounts(client).updateOne(session, new Document(), Updates.set("owner", owner));
            beforeCommit.run();
            return null;
          });
    }
  }

  /** Stops inside its transaction until it is told to go on, and says how that ended. */
  static final class Stalls {
    private Stalls() {}

    public static void main(String[] arguments) {
      try (Store store = Store.open(arguments[0]);
          MongoClient client = MongoClients.create(arguments[0])) {
        Service service = store.service("bank");
        Guard guard = service.lock("account").lease(Duration.ofSeconds(3)).acquire();
        writeOwner(service, client, guard, "frozen", Stalls::stall);
        System.out.println("committed");
      } catch (LockLostException refused) {
        System.out.println("refused");
      }
    }

    private static void stall() {
      try {
        System.out.println("inside");
        String unusedGoOn = Child.INPUT.readLine();
      } catch (IOException cause) {
        throw new UncheckedIOException(cause);
      }
    }
  }

  @Test
  void aJvmFrozenInsideItsTransactionIsRefusedAndHoldsNobodyUp() throws Exception {
    try (Child server = Child.server("mongodb", "mongod")) {
      String url = server.readLine();
      try (Store store = Store.open(url);
          MongoClient client = MongoClients.create(url)) {
        accounts(client).insertOne(new Document("owner", "nobody"));
        // Or the server would end the frozen transaction by itself, after a minute.
        Document limit =
            new Document("setParameter", 1).append("transactionLifetimeLimitSeconds", 3600);
        client.getDatabase("admin").runCommand(limit);
        try (Child frozen = Child.jvm(Stalls.class, Map.of(), url)) {
          assertThat(frozen.readLine()).isEqualTo("inside");
          frozen.signal("STOP");
          try {
            takeOver(store.service("bank"), client);
          } finally {
            frozen.signal("CONT");
          }
          assertThat(frozen.ask("go on")).isEqualTo("refused");
        }
        assertThat(accounts(client).find().first()).containsEntry("owner", "successor");
      }
    }
  }

  private static void takeOver(Service service, MongoClient client) {
    try (Guard guard = service.lock("account").acquire();
        ClientSession idle = client.startSession()) {
      writeOwner(service, client, guard, "successor", () -> {});
      assertThatThrownBy(() -> new MongoFence(service, client).enforce(idle, guard))
          .isInstanceOf(InvalidException.class);
    }
  }
}
