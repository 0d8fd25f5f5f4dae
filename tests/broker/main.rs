//! Tests of the real `holdover` binary against a real RabbitMQ. `docs/development.md` shows how to add one.

mod harness;

mod access;
mod admin;
mod adoption;
mod clients;
mod clock;
mod crashes;
mod delays;
mod disk;
mod doctor;
mod examples;
mod fidelity;
mod health;
mod ingress;
mod keys;
mod migrate;
mod outages;
mod port;
mod postgres;
mod publish;
mod release;
mod settings;
mod shutdown;
mod sidecars;
