//! The native part of the Java library in `java/`. It translates, and decides nothing.
//!
//! Java sends a `Request` as JSON and gets a `Reply` as lines of JSON. What lives between two
//! requests is in a table of `handles`, so a stale one is an error and never a dangling pointer. No
//! Rust thread calls into the JVM: Java's own threads fetch the replies that took a while, and the
//! log. So a pause of the JVM stops no renewal, and no thread here keeps the JVM from exiting.

mod calls;
mod documents;
mod elections;
mod handles;
mod leases;
mod locks;
mod logs;
mod mutations;
mod queries;
mod reply;
mod request;
mod stores;
mod transactions;
mod workers;
mod workflows;

/// The `native` methods of `io.lockstead.Native`. `with_env` turns a panic into an exception.
#[expect(unsafe_code, reason = "the JVM finds these by their names")]
mod exports {
    use jni::{
        EnvUnowned,
        errors::{Error, ThrowRuntimeExAndDefault as Throw},
        objects::{JByteArray, JClass},
        sys::{jboolean, jlong},
    };

    use crate::{calls, logs};

    #[unsafe(no_mangle)]
    extern "system" fn Java_io_lockstead_Native_start<'local>(
        mut env: EnvUnowned<'local>,
        _: JClass<'local>,
        call: jlong,
        request: JByteArray<'local>,
        may_run_here: jboolean,
    ) -> JByteArray<'local> {
        let outcome = env.with_env(|env| {
            match calls::start(call, env.convert_byte_array(&request)?, may_run_here) {
                Some(reply) => env.byte_array_from_slice(&reply),
                None => Ok(JByteArray::default()),
            }
        });
        outcome.resolve::<Throw>()
    }

    #[unsafe(no_mangle)]
    extern "system" fn Java_io_lockstead_Native_cancel<'local>(
        mut env: EnvUnowned<'local>,
        _: JClass<'local>,
        call: jlong,
    ) {
        let outcome = env.with_env(|_| {
            calls::cancel(call);
            Ok::<_, Error>(())
        });
        outcome.resolve::<Throw>();
    }

    #[unsafe(no_mangle)]
    extern "system" fn Java_io_lockstead_Native_nextReply<'local>(
        mut env: EnvUnowned<'local>,
        _: JClass<'local>,
    ) -> JByteArray<'local> {
        env.with_env(|env| env.byte_array_from_slice(&calls::next_reply())).resolve::<Throw>()
    }

    #[unsafe(no_mangle)]
    extern "system" fn Java_io_lockstead_Native_nextLogLine<'local>(
        mut env: EnvUnowned<'local>,
        _: JClass<'local>,
    ) -> JByteArray<'local> {
        env.with_env(|env| env.byte_array_from_slice(&logs::next_line())).resolve::<Throw>()
    }
}
