package io.lockstead;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.IOException;
import java.io.InputStream;
import java.io.UncheckedIOException;
import java.nio.file.Files;
import java.nio.file.Path;

/** Finds and loads the Rust library. */
final class NativeLibrary {
  /** The system property that names a library to load in place of the jar's. */
  static final String PROPERTY = "lockstead.library";

  private static final String FILE = "liblockstead_jni.so";

  private NativeLibrary() {}

  static void load() {
    String own = System.getProperty(PROPERTY);
    try {
      if (own == null) {
        loadFromJar(System.getProperty("os.name") + "-" + System.getProperty("os.arch"));
      } else {
        System.load(Path.of(own).toAbsolutePath().toString());
      }
    } catch (IOException | UnsatisfiedLinkError cause) {
      String advice =
          "It needs Linux with glibc, and a java.io.tmpdir from which programs may run; or name a"
              + " library with -D"
              + PROPERTY;
      String fault = "Lockstead's native library cannot be loaded (" + cause + "). " + advice;
      throw new IncompatibleException(fault).causedBy(cause);
    }
  }

  static void loadFromJar(String platform) throws IOException {
    try (InputStream library =
        NativeLibrary.class.getResourceAsStream("native/" + platform + "/" + FILE)) {
      if (library == null) {
        throw new IncompatibleException(
            "this Lockstead jar has no native library for "
                + platform
                + ". Lockstead runs on Linux: build the jar there, for this processor, with `mvn -f"
                + " java install`, or name a library with -D"
                + PROPERTY);
      }
      // Only this user can enter the folder, so nobody can swap the file before it is loaded.
      Path folder = Files.createTempDirectory("lockstead").toAbsolutePath();
      Path copy = folder.resolve(FILE);
      try {
        Files.copy(library, copy);
        System.load(copy.toString());
      } finally {
        Files.deleteIfExists(copy);
        Files.delete(folder);
      }
    }
  }

  /** The jar's version, which the library's must equal. */
  static String version() {
    try (InputStream text = NativeLibrary.class.getResourceAsStream("version.txt")) {
      return new String(text.readAllBytes(), UTF_8).strip();
    } catch (IOException cause) {
      throw new UncheckedIOException(cause);
    }
  }
}
