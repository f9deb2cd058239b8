//! `AccessService`.

use millrace_broker::Grant;
use millrace_proto::v1::access_service_server::AccessService;
use millrace_proto::v1::{
    self, AddGrantsRequest, AddGrantsResponse, CreateUserRequest, CreateUserResponse,
    DeleteUserRequest, DeleteUserResponse, ListGrantsRequest, ListGrantsResponse, ListUsersRequest,
    ListUsersResponse, RemoveGrantsRequest, RemoveGrantsResponse,
};
use tonic::{Request, Response};

use crate::convert::status;
use crate::pages::Page;
use crate::wire::access;
use crate::{Front, Reply};

#[tonic::async_trait]
impl AccessService for Front {
    async fn create_user(&self, request: Request<CreateUserRequest>) -> Reply<CreateUserResponse> {
        let (
            access,
            CreateUserRequest {
                name,
                password,
                replace,
            },
        ) = (access(&request)?, request.into_inner());
        access
            .put_user(name, &password, replace)
            .await
            .map_err(status)?;
        Ok(Response::new(CreateUserResponse {}))
    }

    async fn list_users(&self, request: Request<ListUsersRequest>) -> Reply<ListUsersResponse> {
        let names = access(&request)?.users().await.map_err(status)?;
        let users = names.into_iter().map(|name| v1::User { name }).collect();
        Ok(Response::new(ListUsersResponse { users }))
    }

    async fn delete_user(&self, request: Request<DeleteUserRequest>) -> Reply<DeleteUserResponse> {
        access(&request)?
            .delete_user(&request.get_ref().name)
            .await
            .map_err(status)?;
        Ok(Response::new(DeleteUserResponse {}))
    }

    async fn add_grants(&self, request: Request<AddGrantsRequest>) -> Reply<AddGrantsResponse> {
        access(&request)?
            .add_grants(read(request.into_inner().grants))
            .await
            .map_err(status)?;
        Ok(Response::new(AddGrantsResponse {}))
    }

    async fn list_grants(&self, request: Request<ListGrantsRequest>) -> Reply<ListGrantsResponse> {
        let (all, only) = (
            access(&request)?.grants().await.map_err(status)?,
            &request.get_ref().user,
        );
        let wanted = all
            .into_iter()
            .filter(|it| only.is_empty() || it.user == *only);
        let grants = wanted.map(
            |Grant {
                 user,
                 resource,
                 name,
                 prefix,
                 right,
             }| v1::Grant {
                user,
                resource,
                name,
                prefix,
                right,
            },
        );
        let key = |it: &v1::Grant| {
            format!(
                "{}\0{}\0{} {} {}",
                it.user, it.name, it.resource, it.prefix, it.right
            )
        };
        let mut page = Page::after(request.get_ref().page_token.clone());
        Ok(Response::new(ListGrantsResponse {
            grants: page.take(grants, key),
            next_page_token: page.next_token(),
        }))
    }

    async fn remove_grants(
        &self,
        request: Request<RemoveGrantsRequest>,
    ) -> Reply<RemoveGrantsResponse> {
        access(&request)?
            .remove_grants(read(request.into_inner().grants))
            .await
            .map_err(status)?;
        Ok(Response::new(RemoveGrantsResponse {}))
    }
}

/// The API and the metadata number their resources and rights alike.
fn read(grants: Vec<v1::Grant>) -> Vec<Grant> {
    let grant = |v1::Grant {
                     user,
                     resource,
                     name,
                     prefix,
                     right,
                 }| Grant {
        user,
        resource,
        name,
        prefix,
        right,
    };
    grants.into_iter().map(grant).collect()
}
