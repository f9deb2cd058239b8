//! `millrace acl`.

use anyhow::Result;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use millrace_client::{Grant, Resource, Right};
use millrace_cluster::ANONYMOUS;
use serde_json::json;

use crate::client_args::ClientArgs;
use crate::terminal::{self, print_json, print_table, row};

/// Give users rights, list them and take them away
#[derive(clap::Args)]
#[command(after_help = "Example:\n  millrace acl list")]
pub struct Args {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// Give a user rights, or deny them
    #[command(
        after_help = "Example:\n  millrace acl grant mailer read --topic email. --group email- --prefix"
    )]
    Grant(Rights),
    /// List the grants
    #[command(after_help = "Example:\n  millrace acl list mailer --json")]
    List {
        /// Only those that name this user
        #[arg(value_name = "USER")]
        of: Option<String>,
    },
    /// Take grants away, named as they were given, and end the streams that relied on them
    #[command(after_help = "Example:\n  millrace acl revoke mailer write --topic email.send")]
    Revoke(Rights),
}

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("resources").required(true).multiple(true))]
struct Rights {
    /// The user, or '*' for every user
    #[arg(value_name = "USER")]
    holder: String,
    /// read, write or administer, or a part of those. Join several with commas
    #[arg(required = true, num_args = 1, action = clap::ArgAction::Set, value_delimiter = ',', ignore_case = true, value_parser = right())]
    rights: Vec<Right>,
    /// On this topic, or '*' for all; may be repeated
    #[arg(long, value_name = "NAME", group = "resources")]
    topic: Vec<String>,
    /// On this group, or '*' for all; may be repeated
    #[arg(long, value_name = "NAME", group = "resources")]
    group: Vec<String>,
    /// On this transactional id, or '*' for all; may be repeated
    #[arg(long, value_name = "ID", group = "resources")]
    transaction: Vec<String>,
    /// On the cluster: read shows its status and metrics, and administer allows everything
    #[arg(long, group = "resources")]
    cluster: bool,
    /// On every topic, group and transactional id whose name begins with NAME
    #[arg(long, conflicts_with = "cluster")]
    prefix: bool,
    /// A denial of the rights, which wins over every grant
    #[arg(long)]
    deny: bool,
    /// Only for clients at this IP address, or in a range such as 10.0.0.0/24; may be repeated
    #[arg(long, value_name = "ADDRESS", default_value = "*")]
    host: Vec<String>,
}

fn right() -> impl TypedValueParser<Value = Right> {
    PossibleValuesParser::new(Right::NAMED.iter().map(|it| it.0)).try_map(|text| {
        let named = Right::NAMED
            .iter()
            .find(|it| it.0.eq_ignore_ascii_case(&text));
        named.map(|it| it.1).ok_or("there is no such right")
    })
}

impl Rights {
    fn grants(self) -> Vec<Grant> {
        let [topic, group, transaction]: [fn(String) -> Resource; 3] = match self.prefix {
            true => [
                Resource::TopicPrefix,
                Resource::GroupPrefix,
                Resource::TransactionPrefix,
            ],
            false => [Resource::Topic, Resource::Group, Resource::Transaction],
        };
        let resources = (self.topic.into_iter().map(topic))
            .chain(self.group.into_iter().map(group))
            .chain(self.transaction.into_iter().map(transaction))
            .chain(self.cluster.then_some(Resource::Cluster));
        let mut grants = Vec::new();
        for on in resources {
            for &right in &self.rights {
                let mut grant = Grant::new(&self.holder, right, on.clone());
                grant.deny = self.deny;
                grants.extend(self.host.iter().map(|host| grant.clone().for_host(host)));
            }
        }
        grants
    }
}

pub async fn run(args: Args, options: &ClientArgs) -> Result<()> {
    terminal::show_warnings();
    let admin = options.client()?.admin();
    let user = match args.verb {
        Verb::Grant(rights) => {
            let user = rights.holder.clone();
            admin.grant(rights.grants()).await?;
            if !["*", ANONYMOUS].contains(&&*user)
                && let Ok(users) = admin.list_users().await
                && !users.contains(&user)
            {
                eprintln!(
                    "warning: there is no user {user:?} yet; create it with `millrace user create {user}`"
                );
            }
            user
        }
        Verb::List { of } => return show(&admin.list_grants(of.as_deref()).await?, options),
        Verb::Revoke(rights) => {
            let user = rights.holder.clone();
            admin.revoke(rights.grants()).await?;
            user
        }
    };
    // The change is made, even if it took away the caller's own right to look.
    match admin.list_grants(Some(&user)).await {
        Ok(grants) => show(&grants, options),
        Err(error) => {
            eprintln!("warning: that is done, but the grants cannot be shown: {error}");
            Ok(())
        }
    }
}

fn show(grants: &[Grant], options: &ClientArgs) -> Result<()> {
    let rows = grants.iter().map(|grant| {
        let named = Right::NAMED.iter().find(|it| it.1 == grant.right);
        let right = named.map_or("", |it| it.0);
        let (resource, name, prefix) = match &grant.resource {
            Resource::Topic(name) => ("topic", &**name, false),
            Resource::TopicPrefix(name) => ("topic", &**name, true),
            Resource::Group(name) => ("group", &**name, false),
            Resource::GroupPrefix(name) => ("group", &**name, true),
            Resource::Transaction(name) => ("transaction", &**name, false),
            Resource::TransactionPrefix(name) => ("transaction", &**name, true),
            _ => ("cluster", "", false),
        };
        (grant, right, resource, name, prefix)
    });
    if options.json {
        let objects = rows.map(|(grant, right, resource, name, prefix)| {
            // A denial has no "right" field, so that a script that knows nothing of denials cannot take it for a grant.
            let effect = if grant.deny { "denied" } else { "right" };
            let mut object = json!({"user": grant.user, effect: right, "resource": resource, "name": name, "prefix": prefix});
            if let Some(host) = &grant.host {
                object["host"] = json!(host);
            }
            object
        });
        print_json(&objects.collect())?;
    } else if grants.is_empty() {
        eprintln!("There are no such grants.");
    } else {
        let cells = rows.map(|(grant, right, resource, name, prefix)| {
            let right = format!("{}{right}", if grant.deny { "deny " } else { "" });
            let prefix = if prefix { "yes" } else { "" };
            let host = grant.host.as_deref().unwrap_or_default();
            row![grant.user, right, resource, name, prefix, host]
        });
        print_table(["USER", "RIGHT", "ON", "NAME", "PREFIX", "HOST"], cells)?;
    }
    Ok(())
}
