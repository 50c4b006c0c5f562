import com.mongodb.ConnectionString;
import com.mongodb.MongoClientSettings;
import com.mongodb.ReadConcern;
import com.mongodb.WriteConcern;
import com.mongodb.client.MongoClient;
import com.mongodb.client.MongoClients;
import com.mongodb.client.MongoCollection;
import com.mongodb.client.model.Filters;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.TimeUnit;
import org.apache.curator.framework.CuratorFramework;
import org.apache.curator.framework.CuratorFrameworkFactory;
import org.apache.curator.framework.recipes.locks.InterProcessMutex;
import org.apache.curator.retry.ExponentialBackoffRetry;
import org.bson.Document;
import org.bson.conversions.Bson;

/** Curator's InterProcessMutex, around plain reads and writes by MongoDB's Java driver. */
public final class CuratorDriver implements Contest.Side {
  private final String zooKeeperAddress;
  private final MongoClientSettings mongoSettings;
  private final List<Connections> processes = new ArrayList<>();

  /** What one process of an application would have. */
  private record Connections(CuratorFramework session, MongoClient mongo) {}

  private CuratorDriver(String zooKeeperAddress, String mongoUrl) {
    this.zooKeeperAddress = zooKeeperAddress;
    this.mongoSettings =
        MongoClientSettings.builder()
            .applyConnectionString(new ConnectionString(mongoUrl))
            .writeConcern(WriteConcern.MAJORITY.withJournal(true))
            .readConcern(ReadConcern.MAJORITY)
            .build();
  }

  public static void main(String[] arguments) {
    Contest.serve(new CuratorDriver(arguments[0], arguments[1]));
  }

  @Override
  public Contest.Contender contender(Document request, int task) throws InterruptedException {
    Connections process = process(task % request.getInteger("processes"));
    MongoCollection<Document> objects =
        process
            .mongo()
            .getDatabase(request.getString("database"))
            .getCollection(request.getString("collection"));
    boolean writes = !request.getString("work").equals("lock");
    return cycle -> {
      InterProcessMutex mutex = new InterProcessMutex(process.session(), "/" + cycle.lock());
      mutex.acquire();
      try {
        cycle.enter();
        if (writes) {
          raiseCounter(objects, cycle.key());
        }
        cycle.leave();
      } finally {
        mutex.release();
      }
    };
  }

  private Connections process(int number) throws InterruptedException {
    while (processes.size() <= number) {
      CuratorFramework session =
          CuratorFrameworkFactory.newClient(zooKeeperAddress, new ExponentialBackoffRetry(100, 3));
      session.start();
      if (!session.blockUntilConnected(30, TimeUnit.SECONDS)) {
        throw new IllegalStateException("ZooKeeper did not answer at " + zooKeeperAddress);
      }
      processes.add(new Connections(session, MongoClients.create(mongoSettings)));
    }
    return processes.get(number);
  }

  private static void raiseCounter(MongoCollection<Document> objects, String id) {
    Bson key = Filters.eq("_id", id);
    Document object = objects.find(key).first();
    object.put("counter", object.getLong("counter") + 1);
    objects.replaceOne(key, object);
  }
}
