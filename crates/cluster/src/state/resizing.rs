//! The steps of a resize. Each that begins ends in the next layout epoch, whether it is published or undone.

use std::iter::repeat_n;

use super::State;
use super::topics::{drop_partitions, new_partitions};
use crate::wire::resize_topic::Step;
use crate::wire::{InitialOffset, MetadataRefusal, Underway};
use crate::{Feature, Topic};

pub fn resize(state: &mut State, topic: &mut Topic, step: Step) -> Result<(), MetadataRefusal> {
    let present = topic.partition_count();
    let epoch = topic.layout_epoch();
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
            let boundaries = &mut topic.resizes.boundaries;
            boundaries.retain(|it| it.layout_epoch >= publish.first_needed);
            boundaries.extend(publish.boundary);
        }
        (Step::Undo(why), Some(underway)) => {
            let coming = std::mem::take(&mut topic.coming);
            drop_partitions(state, topic.id, underway.first_new, &coming);
            topic.layouts.push(present);
            topic.resizes.undone = why;
        }
        (Step::Free(free), None)
            if free.first >= present
                && free.first as usize + free.ends.len() == topic.partitions.len()
                && (free.last_term > 0 || !state.supports(Feature::Level4)) =>
        {
            let most = topic.most_partitions() as usize;
            let initial_offsets = &mut topic.resizes.initial_offsets;
            initial_offsets.resize(most, InitialOffset::default());
            let freed = initial_offsets.iter_mut().skip(free.first as usize);
            for (initial, end) in freed.zip(free.ends) {
                (initial.offset, initial.layout_epoch) = (end, epoch);
            }
            topic.resizes.frees += 1;
            topic.base_term = topic.base_term.max(free.last_term);
            let freed = topic.partitions.split_off(free.first as usize);
            drop_partitions(state, topic.id, free.first, &freed);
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
