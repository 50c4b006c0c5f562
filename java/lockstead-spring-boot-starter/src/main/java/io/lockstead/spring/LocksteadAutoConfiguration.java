package io.lockstead.spring;

import io.lockstead.InvalidException;
import io.lockstead.Service;
import io.lockstead.Store;
import java.io.IOException;
import net.javacrumbs.shedlock.core.LockProvider;
import org.springframework.beans.factory.ObjectProvider;
import org.springframework.boot.autoconfigure.AutoConfiguration;
import org.springframework.boot.autoconfigure.condition.ConditionalOnClass;
import org.springframework.boot.autoconfigure.condition.ConditionalOnMissingBean;
import org.springframework.boot.context.properties.EnableConfigurationProperties;
import org.springframework.boot.health.autoconfigure.contributor.ConditionalOnEnabledHealthIndicator;
import org.springframework.boot.health.contributor.HealthIndicator;
import org.springframework.context.annotation.Bean;
import org.springframework.context.annotation.Configuration;
import org.springframework.core.env.Environment;
import org.springframework.core.io.ClassPathResource;
import org.springframework.core.io.Resource;
import org.springframework.integration.support.locks.LockRegistry;
import org.springframework.util.StringUtils;

/** Gives an application a {@link Store}, its {@link Service}, and adapters for what it has. */
@AutoConfiguration
@EnableConfigurationProperties(LocksteadProperties.class)
public final class LocksteadAutoConfiguration {
  /** Spring closes it after every bean that uses it. */
  @Bean
  @ConditionalOnMissingBean
  Store locksteadStore(LocksteadProperties properties, ObjectProvider<StoreCustomizer> customizers)
      throws IOException {
    if (!StringUtils.hasText(properties.url())) {
      throw new InvalidException("set lockstead.url to the store's URL, or to memory: in a test");
    }
    Store.Builder builder =
        Store.builder()
            .environment(properties.environment())
            .callTimeout(properties.callTimeout())
            .shutdownTimeout(properties.shutdownTimeout());
    Resource usual = new ClassPathResource("lockstead.toml");
    Resource manifest =
        properties.manifest() == null && usual.exists() ? usual : properties.manifest();
    if (manifest != null) {
      builder.manifest(manifest.getContentAsByteArray());
    }
    customizers.orderedStream().forEach(customizer -> customizer.customize(builder));
    return builder.open(properties.url().strip());
  }

  @Bean
  @ConditionalOnMissingBean
  Service locksteadService(Store store, LocksteadProperties properties, Environment environment) {
    String name =
        StringUtils.hasText(properties.service())
            ? properties.service()
            : environment.getProperty("spring.application.name");
    if (name == null) {
      throw new InvalidException("set lockstead.service, or spring.application.name");
    }
    Service service = store.service(name.strip());
    // Asking sets the storage manager to work, before the first request comes.
    boolean unusedIsReady = service.isReady();
    return service;
  }

  @Bean
  BackgroundLifecycle locksteadBackgroundLifecycle(Store store) {
    return new BackgroundLifecycle(store);
  }

  @Configuration(proxyBeanMethods = false)
  @ConditionalOnClass(HealthIndicator.class)
  static final class WithActuator {
    @Bean
    @ConditionalOnEnabledHealthIndicator("lockstead")
    @ConditionalOnMissingBean(name = "locksteadHealthIndicator")
    LocksteadHealthIndicator locksteadHealthIndicator(Service service) {
      return new LocksteadHealthIndicator(service);
    }
  }

  @Configuration(proxyBeanMethods = false)
  @ConditionalOnClass(LockRegistry.class)
  static final class WithIntegration {
    @Bean
    @ConditionalOnMissingBean(LockRegistry.class)
    LocksteadLockRegistry locksteadLockRegistry(Service service, LocksteadProperties properties) {
      return new LocksteadLockRegistry(service, properties.lease());
    }
  }

  @Configuration(proxyBeanMethods = false)
  @ConditionalOnClass(LockProvider.class)
  static final class WithShedLock {
    @Bean
    @ConditionalOnMissingBean(LockProvider.class)
    LocksteadLockProvider locksteadLockProvider(Service service, LocksteadProperties properties) {
      return new LocksteadLockProvider(service, properties.lease());
    }
  }
}
