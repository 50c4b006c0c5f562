import io.lockstead.Documents;
import io.lockstead.Guard;
import io.lockstead.Service;
import io.lockstead.Store;
import org.bson.Document;

/** Lockstead's Java library, on default settings. */
public final class LocksteadDriver implements Contest.Side {
  private final Service service;

  private record Item(long counter, String text) {}

  private LocksteadDriver(Service service) {
    this.service = service;
  }

  public static void main(String[] arguments) {
    Contest.serve(new LocksteadDriver(Store.open(arguments[0]).service(arguments[1])));
  }

  @Override
  public Contest.Contender contender(Document request, int task) {
    Documents objects = service.collection(request.getString("collection"));
    String work = request.getString("work");
    if (work.equals("get")) {
      return cycle -> objects.get(cycle.key(), Item.class).orElseThrow();
    }
    boolean writes = work.equals("write");
    return cycle -> {
      try (Guard guard = service.lock(cycle.lock()).acquire()) {
        cycle.enter();
        if (writes) {
          Item item = objects.get(cycle.key(), Item.class).orElseThrow();
          objects.fenced(guard).upsert(cycle.key(), new Item(item.counter() + 1, item.text()));
        }
        cycle.leave();
      }
    };
  }
}
