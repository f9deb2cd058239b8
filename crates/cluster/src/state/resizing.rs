//! The steps of a resize. Each that begins ends in the next layout epoch, whether it is published or undone.

use std::iter::repeat_n;

use super::State;
use super::topics::{drop_partitions, new_partitions};
use crate::wire::resize_topic::Step;
use crate::wire::{Free, InitialOffset, MetadataRefusal, Underway};
use crate::{Feature, Topic};

pub fn resize(state: &mut State, topic: &mut Topic, step: Step) -> Result<(), MetadataRefusal> {
    let (present, epoch) = (topic.partition_count(), topic.layout_epoch());
    match (step, topic.resizes.underway.take()) {
        (Step::Begin(begin), None) if begin.frees == topic.frees() => {
            topic.coming = new_partitions(state, topic, begin.partitions)?;
            topic.resizes.underway = Some(Underway {
                count: begin.count,
                first_new: topic.partitions.len() as u32,
                former_producers: state.counters.next_producer_id,
                is_assigned: begin.is_assigned,
            });
        }
        (Step::Publish(publish), Some(underway)) => {
            topic.partitions.append(&mut topic.coming);
            topic.layouts.push(underway.count);
            topic.is_assigned |= underway.is_assigned;
            topic.resizes.undone.clear();
            topic
                .resizes
                .boundaries
                .retain(|it| it.layout_epoch >= publish.first_needed);
            topic.resizes.boundaries.extend(publish.boundary);
        }
        (Step::Undo(why), Some(underway)) => {
            drop_partitions(
                state,
                topic.id,
                underway.first_new,
                &std::mem::take(&mut topic.coming),
            );
            topic.layouts.push(present);
            topic.resizes.undone = why;
        }
        (
            Step::Free(Free {
                first,
                ends,
                last_term,
            }),
            None,
        ) if first >= present
            && first as usize + ends.len() == topic.partitions.len()
            && (last_term > 0 || !state.supports(Feature::Level4)) =>
        {
            let most = topic.most_partitions() as usize;
            let initial_offsets = &mut topic.resizes.initial_offsets;
            initial_offsets.resize(most, InitialOffset::default());
            for (initial_offset, offset) in
                initial_offsets.iter_mut().skip(first as usize).zip(ends)
            {
                *initial_offset = InitialOffset {
                    offset,
                    layout_epoch: epoch,
                };
            }
            topic.resizes.frees += 1;
            topic.base_term = topic.base_term.max(last_term);
            drop_partitions(
                state,
                topic.id,
                first,
                &topic.partitions.split_off(first as usize),
            );
        }
        (Step::EndGrace(reached), underway) => {
            topic.resizes.epoch_of_repeats = reached.clamp(topic.epoch_of_repeats(), epoch);
            topic.resizes.underway = underway;
        }
        (Step::Reach(wanted), None) => topic
            .layouts
            .extend(repeat_n(present, wanted.saturating_sub(epoch) as usize)),
        _ => return Err(MetadataRefusal::Overtaken),
    }
    Ok(())
}
