//! Pages keep an answer below gRPC's default limit of 4 MiB. [`cut`] is for a listing, and [`Page`] for the lists of one answer.

use prost::Message;

/// A page takes no item with a further key once it is this large.
const PAGE_BYTES: usize = 2 << 20;

/// One page of an answer. The token is the key of the last item sent, so a change between pages makes no other item go
/// missing.
pub struct Page {
    /// Missing if the caller wants the whole answer.
    after: Option<String>,
    bytes: usize,
    lists: u8,
    last_key: String,
    has_more: bool,
}

impl Page {
    pub fn after(token: Option<String>) -> Self {
        Self {
            after: token,
            bytes: 0,
            lists: 0,
            last_key: String::new(),
            has_more: false,
        }
    }

    /// This page's part of the answer's next list, in the order of `key`.
    pub fn take<T: Message>(
        &mut self,
        items: impl IntoIterator<Item = T>,
        key: impl Fn(&T) -> String,
    ) -> Vec<T> {
        let Some(after) = &self.after else {
            return items.into_iter().collect();
        };
        self.lists += 1;
        let keyed = items
            .into_iter()
            .map(|item| (format!("{}{}", self.lists, key(&item)), item));
        let mut keyed = Vec::from_iter(keyed.filter(|(key, _)| key > after));
        keyed.sort_by(|(a, _), (b, _)| a.cmp(b));
        let mut taken = Vec::new();
        for (key, item) in keyed {
            if self.bytes >= PAGE_BYTES && key != self.last_key {
                self.has_more = true;
                break;
            }
            // With its tag and its length.
            self.bytes += item.encoded_len() + 4;
            self.last_key = key;
            taken.push(item);
        }
        taken
    }

    /// Empty on the last page.
    pub fn next_token(self) -> String {
        if self.has_more {
            self.last_key
        } else {
            String::new()
        }
    }
}

/// Cuts a listing by name to `limit` items or a page's bytes, and returns the next page's token, which is empty on the last page.
///
/// Ask for one item more than `limit`, which shows whether there is a next page.
pub fn cut<T: Message>(items: &mut Vec<T>, limit: usize, name: impl Fn(&T) -> &str) -> String {
    let mut bytes = 0;
    let begins_within_page = |item: &&T| {
        let begins_at = bytes;
        bytes += item.encoded_len();
        begins_at < PAGE_BYTES
    };
    let limit = items
        .iter()
        .take(limit)
        .take_while(begins_within_page)
        .count();
    let has_more = items.len() > limit;
    items.truncate(limit);
    let last = items.last().filter(|_| has_more);
    last.map(name).unwrap_or_default().into()
}

/// A key that orders by topic, and then by partition.
pub fn partition_key(topic: &str, partition: u32) -> String {
    format!("{topic} {partition:010}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listing_has_a_token_only_if_an_item_is_left_over() {
        for (limit, token) in [(2, "b"), (3, ""), (4, "")] {
            let mut items = Vec::from(["a", "b", "c"].map(String::from));
            assert_eq!(cut(&mut items, limit, |item| item), token);
            assert_eq!(items.len(), limit.min(3));
        }
        let mut large = Vec::from(["a", "b", "c"].map(|it| it.repeat(PAGE_BYTES / 2)));
        assert_eq!(cut(&mut large, 9, |item| &item[..1]), "b");
    }

    #[test]
    fn pages_join_up_across_lists_and_keep_equal_keys_together() {
        let item = |key: usize| format!("{key:02}{}", " ".repeat(PAGE_BYTES / 4));
        let lists = [vec![3, 1, 2, 4, 4, 5], vec![], vec![0, 9, 8]]
            .map(|keys| Vec::from_iter(keys.into_iter().map(item)));
        let (mut token, mut pages) = (String::new(), Vec::new());
        while pages.is_empty() || !token.is_empty() {
            let mut page = Page::after(Some(token));
            let taken = lists
                .clone()
                .map(|list| page.take(list, |it| it[..2].into()));
            pages.push(taken.concat().concat().replace(' ', ""));
            token = page.next_token();
        }
        assert_eq!(pages, ["0102030404", "05000809"]);
        let whole = Page::after(None).take(lists[0].clone(), String::clone);
        assert!(whole == lists[0]);
    }
}
