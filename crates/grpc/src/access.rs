//! `AccessService`.

use millrace_broker::{Error, Grant};
use millrace_proto::v1::access_service_server::AccessService;
use millrace_proto::v1::{
    self, AddGrantsRequest, AddGrantsResponse, CreateUserRequest, CreateUserResponse,
    DeleteUserRequest, DeleteUserResponse, ListGrantsRequest, ListGrantsResponse, ListUsersRequest,
    ListUsersResponse, RemoveGrantsRequest, RemoveGrantsResponse,
};
use tonic::{Request, Response, Status};

use crate::convert::status;
use crate::pages::Page;
use crate::wire::access;
use crate::{Front, Reply};

#[tonic::async_trait]
impl AccessService for Front {
    async fn create_user(&self, request: Request<CreateUserRequest>) -> Reply<CreateUserResponse> {
        let access = access(&request)?;
        let asked = request.into_inner();
        let users = access.users();
        let stored = users.put_user(asked.name, &asked.password, asked.replace);
        stored.await.map_err(status)?;
        Ok(Response::new(CreateUserResponse {}))
    }

    async fn list_users(&self, request: Request<ListUsersRequest>) -> Reply<ListUsersResponse> {
        let users = access(&request)?.users().list().await.map_err(status)?;
        let names = users.iter().map(|user| user.name.clone());
        let users = names.map(|name| v1::User { name }).collect();
        Ok(Response::new(ListUsersResponse { users }))
    }

    async fn delete_user(&self, request: Request<DeleteUserRequest>) -> Reply<DeleteUserResponse> {
        let access = access(&request)?;
        let name = &request.get_ref().name;
        access.users().delete_user(name).await.map_err(status)?;
        Ok(Response::new(DeleteUserResponse {}))
    }

    async fn add_grants(&self, request: Request<AddGrantsRequest>) -> Reply<AddGrantsResponse> {
        let access = access(&request)?;
        let grants = read(request.into_inner().grants)?;
        access.users().add_grants(grants).await.map_err(status)?;
        Ok(Response::new(AddGrantsResponse {}))
    }

    async fn list_grants(&self, request: Request<ListGrantsRequest>) -> Reply<ListGrantsResponse> {
        let all = access(&request)?.users().grants().await.map_err(status)?;
        let only = &request.get_ref().user;
        let wanted = all
            .into_iter()
            .filter(|it| only.is_empty() || it.user == *only);
        let key = |it: &v1::Grant| {
            format!(
                "{}\0{}\0{} {} {} {:?}",
                it.user, it.name, it.resource, it.prefix, it.right, it.conditional
            )
        };
        let mut page = Page::after(request.get_ref().page_token.clone());
        Ok(Response::new(ListGrantsResponse {
            grants: page.take(wanted.map(shown), key),
            next_page_token: page.next_token(),
        }))
    }

    async fn remove_grants(
        &self,
        request: Request<RemoveGrantsRequest>,
    ) -> Reply<RemoveGrantsResponse> {
        let access = access(&request)?;
        let grants = read(request.into_inner().grants)?;
        access.users().remove_grants(grants).await.map_err(status)?;
        Ok(Response::new(RemoveGrantsResponse {}))
    }
}

/// The API and the metadata number their resources and rights alike.
fn read(grants: Vec<v1::Grant>) -> Result<Vec<Grant>, Status> {
    let has_both =
        |it: &v1::Grant| it.conditional.is_some() && it.right() != v1::Right::Unspecified;
    if grants.iter().any(has_both) {
        let message = "a grant has both `right` and `conditional`; set one";
        return Err(status(Error::invalid(message)));
    }
    let grants = grants.into_iter().map(|grant| {
        let v1::ConditionalRight { right, deny, host } =
            grant.conditional.unwrap_or(v1::ConditionalRight {
                right: grant.right,
                ..Default::default()
            });
        Grant {
            user: grant.user,
            resource: grant.resource,
            name: grant.name,
            prefix: grant.prefix,
            right,
            deny,
            host,
        }
    });
    Ok(grants.collect())
}

fn shown(grant: Grant) -> v1::Grant {
    let is_conditional = grant.is_conditional();
    let right = grant.right;
    let deny = grant.deny;
    let host = grant.host;
    let unspecified = v1::Right::Unspecified.into();
    v1::Grant {
        user: grant.user,
        resource: grant.resource,
        name: grant.name,
        prefix: grant.prefix,
        right: if is_conditional { unspecified } else { right },
        conditional: is_conditional.then_some(v1::ConditionalRight { right, deny, host }),
    }
}
