package io.lockstead.spring;

import java.time.Duration;
import org.springframework.boot.context.properties.ConfigurationProperties;
import org.springframework.boot.context.properties.bind.DefaultValue;
import org.springframework.core.io.Resource;

/**
 * The properties under {@code lockstead}.
 *
 * @param url the store's URL. It has no default, since a file in each pod would exclude nobody
 * @param service the service's name; by default, {@code spring.application.name}
 * @param manifest the manifest; by default, {@code classpath:lockstead.toml} if that exists
 * @param environment which copy of the service's data to use
 * @param callTimeout how long one call may take
 * @param shutdownTimeout how long a shutdown waits for work that is under way
 * @param lease how long others wait for a lock of the registry or of ShedLock whose holder has died
 */
@ConfigurationProperties("lockstead")
public record LocksteadProperties(
    String url,
    String service,
    Resource manifest,
    @DefaultValue("main") String environment,
    @DefaultValue("30s") Duration callTimeout,
    @DefaultValue("30s") Duration shutdownTimeout,
    @DefaultValue("45s") Duration lease) {

  /** Leaves out the URL, which may hold a password. */
  @Override
  public String toString() {
    return "LocksteadProperties(service " + service + ", environment " + environment + ")";
  }
}
